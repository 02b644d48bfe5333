"""Joins the verdicts on a piece, leaves those records out as it is tokenized, and keeps an account of them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from training.data.curation.duplicates import duplicates_in
from training.data.curation.records import read_verdicts
from training.data.reading.documents import RawRecord, documents_of, place_of
from training.data.reading.pieces import Extent
from training.settings.data import Source
from training.store.files import read_json, write_json

ACCOUNT = "curation.json"  # in the entry of a piece's tokens
EXAMPLES_PER_REASON, EXAMPLE_CHARACTERS = 3, 200


class Verdicts(BaseModel, frozen=True):
    """The entries that say which of a piece's records go."""

    filtered: Path | None = None
    signatures: Path | None = None
    duplicates: list[Path] = []
    number: int = 0
    """Of the piece, among all that were searched for duplicates."""
    overlapping: Path | None = None


class Selection:
    """A record counts for the first step that removes it."""

    def __init__(self, verdicts: Verdicts) -> None:
        self._reasons: dict[int, tuple[str, str]] = {}
        self._steps: list[dict[str, Any]] = []
        self._examples: dict[tuple[str, str], list[dict[str, str]]] = {}
        self._position = 0
        survey = verdicts.filtered or verdicts.signatures or verdicts.overlapping
        assert survey
        documents = read_json(survey / "survey.json")["documents"]
        for step, removals in _removals(verdicts):
            before = len(self._reasons)
            self._reasons = {position: (step, reason) for position, reason in removals} | self._reasons
            removed = len(self._reasons) - before
            self._steps.append({"step": step, "documents_in": documents - before, "documents_removed": removed})

    def kept(self, records: Iterable[RawRecord], extent: Extent, source: Source) -> Iterator[RawRecord]:
        """To be called for each extent of the piece, in order."""
        for record in records:
            why, self._position = self._reasons.get(self._position), self._position + 1
            if why is None:
                yield record
            elif len(examples := self._examples.setdefault(why, [])) < EXAMPLES_PER_REASON:
                [document] = documents_of([record], extent, source, Counter())
                text = repr(document.plain_text()[:EXAMPLE_CHARACTERS])
                examples.append({"place": place_of(extent, document.number, source), "text": text})

    def write_account(self, folder: Path) -> None:
        reasons = [
            {"step": step, "reason": reason, "documents": count, "examples": self._examples[step, reason]}
            for (step, reason), count in Counter(self._reasons.values()).items()
        ]
        write_json(folder / ACCOUNT, {"steps": self._steps, "reasons": reasons})


def _removals(verdicts: Verdicts) -> Iterator[tuple[str, Iterable[tuple[int, str]]]]:
    """Each step that is on, with the positions that it removes and their reasons."""

    def noted(entry: Path) -> Iterable[tuple[int, str]]:
        removed, reasons = read_verdicts(entry)
        return ((position, reasons[reason]) for position, reason in removed.tolist())

    if verdicts.filtered:
        yield "filter", noted(verdicts.filtered)
    if verdicts.signatures:
        copies = duplicates_in(verdicts.number, verdicts.duplicates)
        yield "dedup", ((each, "it repeats an earlier document") for each in copies.tolist())
    if verdicts.overlapping:
        yield "decontaminate", noted(verdicts.overlapping)


def accounts(entries: list[str]) -> Iterator[dict[str, Any]]:
    """Of a source's pieces. None has one if the source is not curated."""
    return filter(None, (read_json(Path(entry, ACCOUNT), {}) for entry in entries))


def counts_by_step(entries: list[str]) -> list[dict[str, Any]]:
    totals: dict[str, Counter[str]] = {}
    for row in (row for account in accounts(entries) for row in account["steps"]):
        totals.setdefault(row.pop("step"), Counter()).update(row)
    return [{"step": step, **counts} for step, counts in totals.items()]
