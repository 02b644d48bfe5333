"""The tokenize stage: pieces of text in, store entries out."""

import json
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from training.data.reading.conversations import Conversation
from training.data.reading.documents import (
    Document,
    Pair,
    Prompt,
    RawRecord,
    Tokens,
    documents_of,
    read_records,
    reject,
)
from training.data.reading.fields import BadRecord
from training.data.reading.pieces import CHAT_VERSION, READING_VERSION, SUMMARY, Extent, Piece
from training.data.tokenizing.engines import EnginesDisagree, FastEngine, ReferenceEngine, fastest_engine
from training.data.tokenizing.layout import HAS_FIELD
from training.data.tokenizing.pipeline import load_pipeline
from training.data.tokenizing.supervised import SupervisedEncoder
from training.data.tokenizing.token_files import index_token_file
from training.data.tokenizing.workers import available_workers, in_order
from training.data.tokenizing.writer import ShardWriter, Tokenized
from training.errors import notify
from training.settings.data import Source
from training.store.files import write_json

BATCH_BYTES = 1 << 20


class Selection(Protocol):
    """Leaves some of a piece's records out."""

    def kept(self, records: Iterable[RawRecord], extent: Extent, source: Source) -> Iterator[RawRecord]: ...

    def write_account(self, folder: Path) -> None: ...


class PieceTokenizer:
    def __init__(self, folder: Path, loaded: Path | None = None, *, trusts_fast_engine: bool = True) -> None:
        """`loaded` is a folder with the tokenizer's `Pipeline`, which spares importing transformers."""
        self.folder, self._loaded, self._trusts_fast_engine = folder, loaded, trusts_fast_engine
        self.pipeline = load_pipeline(loaded or folder)
        self.reference = ReferenceEngine(self.pipeline)

    @cached_property
    def engine(self) -> FastEngine | ReferenceEngine:
        return fastest_engine(self.pipeline, self.reference) if self._trusts_fast_engine else self.reference

    @cached_property
    def supervised(self) -> SupervisedEncoder:
        return SupervisedEncoder(self.folder, self.pipeline, self.reference, fast=self._trusts_fast_engine)

    def write(self, piece: Piece, source: Source, folder: Path, new_selection: Callable[[], Selection | None]) -> None:
        if piece.is_read_in_place:
            index = index_token_file(Path(piece.paths()[0]), source, self.pipeline, folder)
            write_json(folder / SUMMARY, {"empty_documents": 0, "bad_records": 0, **index})
            return
        try:
            self._write(piece, source, folder, new_selection())
        except EnginesDisagree as where:
            notify(f"the fast tokenizer differs from transformers' {where}; going on with the slower reference")
            self.engine, self._trusts_fast_engine = self.reference, False
            vars(self).pop("supervised", None)
            shutil.rmtree(folder)
            folder.mkdir()
            self._write(piece, source, folder, new_selection())

    def _write(self, piece: Piece, source: Source, folder: Path, selection: Selection | None) -> None:
        writer = ShardWriter(folder, 2**31 if source.format == "tokens" else self.reference.id_limit)
        counts = Counter(empty_documents=0, bad_records=0)

        def records(extent: Extent) -> Iterator[RawRecord]:
            found = read_records(extent, source)
            return selection.kept(found, extent, source) if selection else found

        calls = ((batch, extent, source) for extent in piece.extents for batch in _batches(records(extent)))
        if piece.wants_workers and (workers := available_workers()) > 1:
            work = partial(_in_a_worker, self.folder, self._loaded, self._trusts_fast_engine)
            results = in_order(work, calls, workers)
        else:
            results = (self.tokenize(*call) for call in calls)
        engine = None
        for tokenized, its_counts, engine in results:  # noqa: B007
            counts.update(its_counts)
            if tokenized:
                writer.add(tokenized)
        writer.finish_shard()
        if selection:
            selection.write_account(folder)
        version = {"reading_version": READING_VERSION} | ({"chat_version": CHAT_VERSION} if source.messages else {})
        write_json(folder / SUMMARY, {**counts, "shards": writer.shards, "engine": engine, **version})

    def tokenize(
        self, records: list[RawRecord], extent: Extent, source: Source
    ) -> tuple[Tokenized | None, Counter[str], str | None]:
        """Also returns what was skipped or is remarkable, and the name of the engine."""
        counts = Counter[str]()
        batch = list(documents_of(records, extent, source, counts))
        if source.format == "tokens":
            return self._as_they_are(batch, counts) if batch else None, counts, None
        if source.supervised:
            return self._answers(batch, extent, source, counts), counts, self.supervised.engine.name
        return self._texts(batch, extent, source, counts) if batch else None, counts, self.engine.name

    def _texts(self, batch: list[Document], extent: Extent, source: Source, counts: Counter[str]) -> Tokenized:
        texts = [document.plain_text() for document in batch]
        if extent.format == "text" and source.separator is None:
            counts["markers"] += sum(text.count(self.reference.spelling(self.pipeline.eos)) for text in texts)
        ids, lengths = self.engine.encode(texts)
        ids, lengths = np.insert(ids, lengths.cumsum(), self.pipeline.eos), lengths + 1
        if self.pipeline.bos is not None:
            ids, lengths = np.insert(ids, lengths.cumsum() - lengths, self.pipeline.bos), lengths + 1
        return Tokenized(ids, None, lengths, [each.hash for each in batch], [each.size for each in batch])

    def _answers(self, batch: list[Document], extent: Extent, source: Source, counts: Counter[str]) -> Tokenized | None:
        examples, hashes, records = [], [], []
        for document in batch:
            answers = document.content if isinstance(document.content, Pair) else [document.content]
            try:
                marked = [each for answer in answers for each in self.supervised.mark(answer, source, counts)]
                if source.chosen and len(marked) != 2:
                    raise BadRecord("one of its two answers has nothing to learn")
            except BadRecord as problem:
                reject(problem, extent, document.number, source, counts)
            else:
                examples += marked
                hashes += [document.hash] * len(marked)  # so a holdout takes all examples of a record or none
                records.append(_for_rewards(document, counts))
        if not examples:
            return None
        sizes = list(map(self.supervised.learned_bytes, examples))
        return Tokenized(*self.supervised.encode(examples), hashes, sizes, "".join(records).encode())

    def _as_they_are(self, batch: list[Document], counts: Counter[str]) -> Tokenized:
        rows = [document.content for document in batch if isinstance(document.content, Tokens)]
        counts["rows_with_eos"] += sum(self.pipeline.eos in row.ids for row in rows)
        ids, mask = (np.concatenate(arrays) for arrays in zip(*rows, strict=True))
        lengths = np.array([len(row.ids) for row in rows])
        return Tokenized(ids, mask, lengths, [each.hash for each in batch], [0] * len(rows))


def _for_rewards(document: Document, counts: Counter[str]) -> str:
    """Its line in the shard's records. Only a prompt has one."""
    if not isinstance(document.content, Prompt):
        return ""
    asked, record = document.content
    counts.update(HAS_FIELD + name for name in record)
    prompt = asked.messages if isinstance(asked, Conversation) else document.plain_text()
    return json.dumps([prompt, record], default=str) + "\n"


_worker = cache(PieceTokenizer)


def _in_a_worker(folder: Path, loaded: Path | None, trusts_fast_engine: bool, *call: Any) -> Any:
    return _worker(folder, loaded, trusts_fast_engine=trusts_fast_engine).tokenize(*call)


def _batches(records: Iterable[RawRecord]) -> Iterator[list[RawRecord]]:
    batch: list[RawRecord] = []
    size = 0
    for record in records:
        batch.append(record)
        size += max(_size(record[1]), 100)  # A tiny document still takes memory.
        if size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _size(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, list) and value and isinstance(value[0], int):
        return 8 * len(value)
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return 8
