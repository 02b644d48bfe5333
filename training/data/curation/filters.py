"""A source's `filter`: datatrove's quality rules, conditions on a field, and the user's own functions."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from training.data.curation.records import Candidate, candidates, write_verdicts
from training.data.reading.documents import place_of
from training.data.reading.fields import BadRecord, lookup
from training.data.reading.formats import parse_json_line
from training.data.reading.pieces import Piece
from training.errors import UserError
from training.settings.curation import Condition, Filter
from training.settings.data import Source

DATATROVE_CLASSES = {
    "gopher_quality": "GopherQualityFilter",
    "gopher_repetition": "GopherRepetitionFilter",
    "c4_quality": "C4QualityFilter",
    "fineweb_quality": "FineWebQualityFilter",
}
Judge = Callable[[dict[str, Any], str], str | None]
"""Given a record and its text: why it goes, or None."""


def survey_filters(piece: Piece, source: Source, holdout: float, functions: dict[str, Callable], folder: Path) -> None:
    """`functions` are the user's, under their names in `filter`."""
    judges = {_name(each): _judge(each, functions) for each in source.filter}

    def reasons(candidate: Candidate) -> Iterator[str]:
        record = parse_json_line(candidate.record) if candidate.extent.format == "jsonl" else candidate.record
        record, text = record if isinstance(record, dict) else {"text": record}, candidate.document.plain_text()
        for name, judge in judges.items():
            try:
                if (detail := judge(record, text)) is not None:
                    yield f"{name}: {detail}" if detail else name
            except Exception as error:
                problem = error if isinstance(error, BadRecord) else f"{type(error).__name__}: {error}"
                place = place_of(candidate.extent, candidate.document.number, source)
                raise UserError(f"{place}: filter {name} failed: {problem}") from None

    write_verdicts(((each.position, next(reasons(each), None)) for each in candidates(piece, source, holdout)), folder)


def _name(setting: Filter) -> str:
    if isinstance(setting, str):
        return setting
    bounds = setting.model_dump(exclude={"field"}, exclude_none=True)
    return " ".join([setting.field, *(f"{key} {value}" for key, value in bounds.items())])


def _judge(setting: Filter, functions: dict[str, Callable]) -> Judge:
    if isinstance(setting, Condition):
        return partial(_by_condition, setting)
    return partial(_by_function, functions[setting]) if setting in functions else _rule(setting)


def _by_condition(condition: Condition, record: dict[str, Any], text: str) -> str | None:
    """A CSV file has its numbers as text."""
    value = lookup(record, condition.field)
    if value in (None, ""):
        return "it has no value"
    passes = condition.equals is None or value == condition.equals or value == str(condition.equals)
    passes = passes and (condition.min is None or float(value) >= condition.min)
    return None if passes and (condition.max is None or float(value) <= condition.max) else ""


def _by_function(keep: Callable, record: dict[str, Any], text: str) -> str | None:
    if (verdict := keep(record)) is None:
        raise BadRecord("it returned None; return True to keep a record, and False to remove it")
    return None if verdict else ""


def _rule(name: str) -> Judge:
    try:
        import spacy  # noqa: F401 (datatrove splits words with it)
        from datatrove.data import Document
        from datatrove.pipeline import filters
    except ImportError:
        raise UserError(f"filter: {name} needs two packages: pip install datatrove spacy") from None
    rule = getattr(filters, DATATROVE_CLASSES[name])()

    def judge(record: dict[str, Any], text: str) -> str | None:
        verdict = rule.filter(Document(text, ""))
        stays, detail = verdict if isinstance(verdict, tuple) else (verdict, "")
        return None if stays else detail

    return judge
