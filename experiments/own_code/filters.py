"""Filters for `data.sources.NAME.filter`. Each gets a record, and says whether it stays."""

from typing import Any


def is_prose(record: dict[str, Any]) -> bool:
    text = record["text"]
    return sum(map(str.isalpha, text)) > 0.6 * len(text)


def is_about_classes(record: dict[str, Any]) -> bool:
    return is_prose(record) and "class" in record["text"]


def is_other_prose(record: dict[str, Any]) -> bool:
    return is_prose(record) and not is_about_classes(record)


def is_code_or_table(record: dict[str, Any]) -> bool:
    return not is_prose(record)
