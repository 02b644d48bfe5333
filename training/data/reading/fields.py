"""Picking fields, such as `instances[0].output`, out of a record."""

import re
from functools import cache
from string import Formatter
from typing import Any

from training.settings.data import Source


class BadRecord(Exception):
    """One record cannot be used. The reader adds the file and line."""


def too_large(source: Source) -> BadRecord:
    return BadRecord(
        f"the document is larger than `max_document_bytes` ({source.max_document_bytes:,}); raise that, "
        "or for plain text set `separator`, `document: paragraph` or `document: line`"
    )


def half_a_pair(character: str) -> BadRecord:
    return BadRecord(f"holds half of a surrogate pair, {character!a}, as when an emoji is cut in two")


@cache
def _steps(field: str) -> list[str]:
    return re.findall(r"[^.\[\]]+", field)


@cache
def template_parts(template: str) -> list[tuple[str, str | None]]:
    """(literal text, the field after it) pairs."""
    return [(literal, field) for literal, field, _, _ in Formatter().parse(template)]


def lookup(record: Any, field: str) -> Any:
    if not isinstance(record, dict):
        raise BadRecord(f"expected an object with the field {field!r}, found {record!r:.60}")
    if field in record:
        return record[field]
    value = record
    try:
        for step in _steps(field):
            value = value[int(step)] if isinstance(value, list) else value[step]  # type: ignore[call-overload]
    except (LookupError, TypeError, ValueError):
        raise BadRecord(f"no field {field!r}; the record has: {', '.join(record)}") from None
    return value


def optional(record: Any, field: str) -> Any:
    """None if it is missing."""
    if isinstance(record, dict) and _steps(field) == [field]:
        return record.get(field)
    try:
        return lookup(record, field)
    except BadRecord:
        return None


def fields_used(source: Source) -> list[str]:
    """The fields that a record must have."""
    if source.format == "tokens":
        return ["input_ids"]
    templates = (source.prompt, source.completion, source.chosen, source.rejected)
    parts = [part for template in templates for part in template_parts(template or "")]
    return [field for _, field in parts if field] or [source.messages or source.text]


def columns_used(source: Source, columns: list[str]) -> list[str]:
    """Those of a table's columns that the source reads."""
    fields = fields_used(source)
    return [column for column in columns if any(column in (field, *_steps(field)[:1]) for field in fields)]


def _optional_columns(source: Source) -> list[str]:
    if source.format == "tokens":
        return ["labels", "attention_mask"]
    own = [*_steps(source.tools)[:1], "system"] if source.supervised else []
    if not (earlier := source.as_read_earlier()):
        return own
    fields = [name for field in fields_used(earlier) for name in (field, *_steps(field)[:1])]
    return [*own, *fields, *_optional_columns(earlier)]


def columns_read(source: Source, columns: list[str]) -> list[str]:
    """`columns_used` and the optional ones. All for a filter or a reward, or if none is used, to list them."""
    used = [] if source.filter or source.is_prompt else columns_used(source, columns)
    return [column for column in columns if not used or column in (*used, *_optional_columns(source))]


def respelled(source: Source, columns: list[str]) -> list[str]:
    """A header with the letter case of the source's fields, for each field that no column matches exactly."""
    fields = [*_optional_columns(source), *fields_used(source)]
    wanted = {name.casefold(): name for field in fields for name in (field, *_steps(field)[:1])}
    return [name if (name := wanted.get(column.casefold())) and name not in columns else column for column in columns]
