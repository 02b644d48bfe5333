"""A piece's records by their position in it, and the notes of which of them a step removes."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from training.data.reading.documents import Document, documents_of, read_records
from training.data.reading.pieces import Extent, Piece
from training.data.tokenizing.layout import holdout_limit
from training.settings.data import Source
from training.store.files import read_json, write_json

_WITHOUT_SPACES = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # in Thai, Japanese and Chinese, a character is a word
_WORD = re.compile(rf"[^\W{_WITHOUT_SPACES}]+|[{_WITHOUT_SPACES}]")
REMOVAL = np.dtype([("position", "<i8"), ("reason", "<i4")])


class Candidate(NamedTuple):
    position: int
    extent: Extent
    record: Any
    document: Document


def candidates(piece: Piece, source: Source, holdout: float) -> Iterator[Candidate]:
    """The documents that may be removed. Held-out ones stay, so that all runs are validated on the same text."""
    limit, counts = holdout_limit(holdout), Counter[str]()
    records = ((extent, record) for extent in piece.extents for record in read_records(extent, source))
    for position, (extent, record) in enumerate(records):
        for document in documents_of([record], extent, source, counts):
            if document.hash >= limit:
                yield Candidate(position, extent, record[1], document)


def words_of(text: str) -> list[str]:
    """Without letter case and punctuation."""
    return _WORD.findall(text.lower())


def write_verdicts(verdicts: Iterable[tuple[int, str | None]], folder: Path) -> None:
    """Each is a candidate's position, and why it goes. None if it stays."""
    reasons: dict[str, int] = {}
    documents = 0

    def removals() -> Iterator[tuple[int, int]]:
        nonlocal documents
        for position, reason in verdicts:
            documents += 1
            if reason:
                yield position, reasons.setdefault(reason, len(reasons))

    np.save(folder / "removed.npy", np.fromiter(removals(), REMOVAL))
    write_json(folder / "survey.json", {"documents": documents, "reasons": list(reasons)})


def read_verdicts(entry: Path) -> tuple[np.ndarray, list[str]]:
    """The removals in their order, and the reasons that they number."""
    return np.load(entry / "removed.npy"), read_json(entry / "survey.json")["reasons"]
