"""`samerun schema`: the settings model as a JSON schema or as the reference page."""

import json
from argparse import Namespace
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from training.settings.base import NAME_PATTERN
from training.settings.run import Settings, SettingsFile
from training.settings.validation import settings_tree

INTRODUCTION = """\
# Settings reference

This page lists every setting. `samerun schema --markdown` prints it, and `samerun schema` prints the same as a JSON
schema for your editor. Paths are relative to the folder in which you run the command.

[settings.md](settings.md) explains how files, overrides and sweeps combine.

A settings file is UTF-8 and at most 1 MB, and describes at most 1,000 runs. A run saves and evaluates at most
a million times.
"""
FORMULA = {
    "type": "object",
    "properties": {"$formula": {"description": "Works the value out from other settings."}},
    "required": ["$formula"],
    "additionalProperties": False,
}
LIKE_THE_ONE_BEFORE = (("resources", "jobs", "evaluate"), ("resources", "jobs", "export"))


def main(arguments: Namespace) -> None:
    print(reference_page() if arguments.markdown else json.dumps(editor_schema(), indent=1))


def editor_schema() -> dict[str, Any]:
    """What one file may hold. No key is required, because it may come from the file that this one extends."""
    schema = SettingsFile.model_json_schema()
    sections, top = schema["$defs"], schema["properties"]
    for section in (schema, *sections.values()):
        section.pop("required", None)
    # The short forms that validators turn into the long ones.
    _also_allow(sections["Evaluation"]["properties"]["tasks"], {"type": "array", "items": {"type": "string"}})
    for key in ("mixture", "validation", "test"):
        _also_allow(sections["Data"]["properties"][key], {"type": ["string", "null"]})
    _also_allow(sections["Data"]["properties"]["dedup"], {"enum": ["exact", "near", True, False]})
    _also_allow(sections["Data"]["properties"]["decontaminate"], {"type": "boolean"})
    _also_allow(sections["Source"]["properties"]["filter"], {"type": ["string", "object", "null"]})
    _also_allow(top["name"], {"type": "number"})
    _also_allow(sections["Data"]["properties"]["sources"]["patternProperties"][NAME_PATTERN], {"type": "null"})
    for section in (schema, *sections.values()):
        for setting in section.get("properties", {}).values():
            _also_allow(setting, {"$ref": "#/$defs/Formula"})
    sections["Formula"] = FORMULA

    dotted = {
        ".".join(key): {"description": field.description or ""}
        for key, field in settings_tree(Settings)
        if "NAME" not in key
    }
    sections["Overrides"] = {
        "type": ["object", "null"],
        "properties": dotted | {key: top[key] for key in dotted if key in top},
    }
    by_name = {"additionalProperties": {"$ref": "#/$defs/Overrides"}}
    top["runs"]["anyOf"] = [{"type": ["object", "string", "null"], **by_name}]
    axes = {"properties": dotted, "additionalProperties": {"type": ["array", "object", "null"], **by_name}}
    top["sweep"]["anyOf"] = [{"type": ["object", "null"], **axes}]
    return schema


def _also_allow(setting: dict[str, Any], form: dict[str, Any]) -> None:
    rules = {key: setting.pop(key) for key in list(setting) if key not in ("title", "description", "default")}
    setting["anyOf"] = [*rules.get("anyOf", [rules]), form]


def reference_page() -> str:
    fields = [(key, field) for key, field in settings_tree(SettingsFile) if key[-1] != "repeated_prefixes"]
    fields = [(key, field) for key, field in fields if key[:-1] not in LIKE_THE_ONE_BEFORE]
    sections = {key[0]: "" for key, _ in fields if len(key) > 1}
    tables: dict[str, list[str]] = {"Top level": []} | {name: [] for name in sections}
    for key, field in fields:
        meaning = " ".join((field.description or "").split())
        if key[0] in sections and len(key) == 1:
            sections[key[0]] = f"{meaning}\n\n"
            continue
        choices = ", ".join(f"`{choice}`" for choice in _choices(field.annotation))
        meaning += f" Choices: {choices}." if choices.count("`") > 2 else ""
        row = f"| `{'.'.join(key)}` | {_default(field)} | {meaning} |"
        tables[key[0] if len(key) > 1 else "Top level"].append(row)
    header = "| Key | Default | Meaning |\n|---|---|---|\n"
    pages = [f"## {name}\n\n{sections.get(name, '')}{header}" + "\n".join(rows) for name, rows in tables.items()]
    return "\n\n".join([INTRODUCTION.rstrip(), *pages])


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [choice for choice in get_args(annotation) if isinstance(choice, str)]
    return [choice for inner in get_args(annotation) for choice in _choices(inner)]


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    is_empty = isinstance(default, BaseModel) or default in (None, [], {})
    return "" if is_empty else f"`{default if isinstance(default, str) else json.dumps(default)}`"
