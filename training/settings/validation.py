"""pydantic's findings, retold by file, line and key."""

import difflib
from collections.abc import Iterator
from typing import Any, cast, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from training.errors import UserError
from training.settings.base import NAME_PATTERN, NAME_RULE
from training.settings.document import Document
from training.settings.merging import Key
from training.settings.run import Settings, SettingsFile


def validate(document: Document) -> Settings:
    try:
        return Settings.model_validate(document.values)
    except ValidationError as error:
        findings = error.errors()
    # A mistyped key also shows up as a missing one; the first message is the useful one.
    findings = [finding for finding in findings if finding["type"] == "extra_forbidden"] or findings
    problems: dict[Key, list[str]] = {}
    for finding in findings:
        key, problem = _retell(finding, document.values)
        problems.setdefault(key, []).append(problem)
    lines = []
    for key, alternatives in problems.items():
        name = f"{'.'.join(key)}: " if key else ""
        lines.append(f"{document.place(key)}: {name}{', or '.join(dict.fromkeys(alternatives))}")
    raise UserError("\n".join(lines))


def _retell(finding: ErrorDetails, values: Any) -> tuple[Key, str]:
    key: list[str] = []
    for part in finding["loc"]:  # which also names the members of unions: keep what is in the file
        if (isinstance(values, dict) and part in values) or (isinstance(values, list) and isinstance(part, int)):
            values = cast(Any, values)[part]
            key.append(str(part))
    if finding["type"] == "missing":
        return (*key, str(finding["loc"][-1])), "is required"
    if finding["type"] == "extra_forbidden":
        return tuple(key), "unknown key" + _suggestion(tuple(key))
    problem = finding["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if finding.get("ctx", {}).get("pattern") == NAME_PATTERN:
        problem = NAME_RULE
    if finding["type"] == "model_type":
        problem = "should be a section of `key: value` lines"
    head, _, rest = problem.partition(": ")
    if not key and head.partition(".")[0] in Settings.model_fields and " " not in head:
        return tuple(head.split(".")), rest  # a check across sections names its key itself
    if finding["type"] != "value_error" and not isinstance(finding["input"], dict | list):
        problem += f" (got {finding['input']!r:.60})"
    return tuple(key), problem


def _suggestion(key: Key) -> str:
    *section, name = key
    known = [path for path, _ in settings_tree(SettingsFile)]
    siblings = [
        path[-1]
        for path in known
        if len(path) == len(key) and all(mine in (theirs, "NAME") for mine, theirs in zip(path, section, strict=False))
    ]
    close = difflib.get_close_matches(name.lower(), siblings, n=1)
    elsewhere = [".".join(path) for path in known if path[-1] == name]
    if "." in name:
        return "; dotted keys belong in `runs` and `sweep`, so write it as a nested section"
    if elsewhere or close:
        return f"; did you mean {(close or elsewhere)[0]}?"
    return f"; known here: {', '.join(siblings)}"


def settings_tree(model: type[BaseModel], prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Each setting's key and pydantic field. NAME stands for a key that the user chooses."""
    for name, field in model.model_fields.items():
        key = (*prefix, field.alias or name)
        yield key, field
        named = getattr(field.annotation, "__origin__", None) is dict
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from settings_tree(kind, (*key, "NAME") if named else key)
