"""From the tokens of a batch back to the files and lines of their documents."""

from bisect import bisect_right
from collections import Counter, defaultdict
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from training.data.batches.corpus import Span
from training.data.batches.samples import Sample
from training.data.batches.shards import ForeignShard, StoredShard
from training.data.reading.documents import read_documents
from training.data.reading.streams import lines_before
from training.plan.inputs import Inputs
from training.store.run.spec import RunSpec


class _Stored(NamedTuple):
    """A document as the store knows it: by its content, not by its place."""

    hash: int
    earlier_copies: int


class DocumentPlaces:
    """A piece's text is read again when a row first asks for it, and then once for all rows."""

    def __init__(self, spec: RunSpec, inputs: Inputs, rows: list[Sample]) -> None:
        self._data, self._inputs = spec.data, inputs
        self._source_of: dict[str, str] = {}
        for name in spec.data.settings.training_sources():
            tokens = spec.data.sources[name]
            self._source_of |= dict.fromkeys([*tokens.entries, *tokens.megatron], name)
        self._spans: dict[str, list[Span]] = defaultdict(list)
        for span in (span for row in rows for span in row):
            self._spans[_entry(span)].append(span)
        self._places: dict[str, dict[int, list[str]]] = {}

    def of(self, row: Sample) -> list[str]:
        """Each of the row's documents, as its source, its file and its number there."""
        return [place for span in row[:: self._data.settings.sample.rows] for place in self._of_span(span)]

    def _of_span(self, span: Span) -> list[str]:
        shard, entry = span.shard, _entry(span)
        name = self._source_of.get(shard.prefix) or self._source_of[entry]
        if isinstance(shard, ForeignShard):
            file = self._data.sources[name].in_place.get(entry, f"{shard.prefix}.bin")
            first, last = (
                bisect_right(range(shard.file.documents), token, key=shard.file.start_of)
                for token in (span.start, span.stop - 1)
            )
            return [f"source {name}: {_short(file)}, document {number}" for number in range(first, last + 1)]
        if entry not in self._places:
            self._places[entry] = self._search(name, entry)
        answers = self._data.settings.sample.rows  # both answers of a pair have the record's hash
        copies = [
            (self._places[entry].get(each.hash), each.earlier_copies // answers) for each in _stored_documents(span)
        ]
        return [
            f"source {name}: {places[min(earlier, len(places) - 1)] if places else 'no longer in its files'}"
            for places, earlier in copies
        ]

    def _search(self, name: str, entry: str) -> dict[int, list[str]]:
        """By hash, the places of the documents that the batch takes from an entry, and of their earlier copies."""
        source = self._data.settings.sources[name]
        pieces = self._inputs.pieces(self._data.settings, name)
        piece = dict(zip(self._data.sources[name].entries, pieces, strict=False)).get(entry)
        wanted = Counter[int]()
        for each in (each for span in self._spans[entry] for each in _stored_documents(span)):
            wanted[each.hash] = max(wanted[each.hash], each.earlier_copies + 1)
        places: dict[int, list[str]] = defaultdict(list)
        left = wanted.total()
        for extent in piece.extents if piece else ():
            unit, before = ("row", 0) if extent.is_table else ("line", lines_before(extent, source))
            for document in read_documents(extent, source, Counter()):
                if document.hash in wanted and len(places[document.hash]) < wanted[document.hash]:
                    places[document.hash].append(f"{_short(extent.file.path)}, {unit} {before + document.number}")
                    if not (left := left - 1):
                        return places
        return places


def _stored_documents(span: Span) -> list[_Stored]:
    assert isinstance(span.shard, StoredShard)
    table = _table(span.shard)
    within = np.flatnonzero((table["start"] < span.stop) & (table["start"] + table["tokens"] > span.start))
    # The table is sorted by hash, and the copies of a document stand in it in their order.
    return [
        _Stored(int(table["hash"][index]), int(index - table["hash"].searchsorted(table["hash"][index])))
        for index in sorted(within, key=lambda index: table["start"][index])
    ]


@lru_cache(maxsize=8)
def _table(shard: StoredShard) -> np.ndarray:
    return shard.table.read(0, shard.table.length)


def _entry(span: Span) -> str:
    return str(Path(span.shard.prefix).parent)


def _short(file: str) -> Path:
    path = Path(file)
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
