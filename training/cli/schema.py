"""`samerun schema`: the settings model as a JSON schema or as the reference page."""

import json
from argparse import Namespace
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic.json_schema import SkipJsonSchema

from training.settings.base import NAME_PATTERN
from training.settings.run import Settings, SettingsFile
from training.settings.validation import settings_tree

INTRODUCTION = """\
# Settings reference

`samerun schema --markdown` prints this page. [Files and commands](settings.md) explains how settings combine.
"""
COMMON = {
    "data.sources": ('{web: {path: "web/*.jsonl"}}', "The text, as named sets of files"),
    "data.sequence_length": ("1024", "The tokens that the model sees at once"),
    "data.holdout": ("0.01", "The share of documents that is kept for validation; by default none"),
    "tokenizer": ("{train: {vocab_size: 4096}}", "Or `{pretrained: NAME}`. A pretrained model brings its own"),
    "model": ("{architecture: llama, settings: {hidden_size: 512}}", "Or `{pretrained: NAME}`, to fine-tune"),
    "train.steps": ("1000", "The length of the run. `train.epochs` and `train.tokens` also give one"),
    "train.global_batch_size": ("64", "The sequences in a step, over all devices"),
    "optimizer.lr": ("1e-3", "The peak learning rate, and the first thing to sweep"),
    "schedule.warmup_steps": ("100", "The steps in which the rate rises to its peak"),
    "resources": ("{nodes: 2, devices_per_node: 8}", "Where it trains. The number of devices changes no bit"),
}
"""What nearly every experiment sets, each with an example and a plain meaning."""
ALL_SETTINGS = """\
## Every setting

{contents}

Paths are relative to the folder in which you run the command. A settings file is UTF-8 and at most 1 MB, and describes
at most 1,000 runs. A run saves and evaluates at most a million times."""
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
    sections = _sections()
    contents = ", ".join(f"[{name}](#{name.lower().replace(' ', '-')})" for name in sections)
    parts = [f"### {name}\n\n{text}" for name, text in sections.items()]
    return "\n\n".join([INTRODUCTION.rstrip(), _common(), ALL_SETTINGS.format(contents=contents), *parts])


def _common() -> str:
    rows = [_row(f"`{key}`", f"`{example}`", meaning) for key, (example, meaning) in COMMON.items()]
    lead = "Most experiments need no others. [The tutorial](tutorial.md) has them all in one file."
    return f"## The ten that matter\n\n{lead}\n\n| Key | Example | Meaning |\n|---|---|---|\n" + "\n".join(rows)


def _sections() -> dict[str, str]:
    """The text of each, by name."""
    fields = [(key, field) for key, field in settings_tree(SettingsFile) if SkipJsonSchema() not in field.metadata]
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
        row = _row(f"`{'.'.join(key)}`", _default(field), meaning)
        tables[key[0] if len(key) > 1 else "Top level"].append(row)
    header = "| Key | Default | Meaning |\n|---|---|---|\n"
    return {name: sections.get(name, "") + header + "\n".join(rows) for name, rows in tables.items()}


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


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
