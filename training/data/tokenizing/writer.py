"""Writing tokenized documents into a store entry."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from training.data.tokenizing.layout import DOCUMENT, INDEX_HEADER, INDEX_MAGIC, TOKEN_TYPES

# A shard's table of documents is sorted in memory, so a piece with more documents gets several shards.
SHARD_DOCUMENTS = 200_000


class Tokenized(NamedTuple):
    """Some documents: `ids` and `mask` run through all of them, the rest have an item per document."""

    ids: np.ndarray
    mask: np.ndarray | None
    lengths: np.ndarray
    hashes: list[int]
    learned_bytes: list[int]
    records: bytes = b""


class ShardWriter:
    def __init__(self, folder: Path, id_limit: int) -> None:
        self.folder = folder
        self.type_code = 8 if id_limit <= 1 << 16 else 4
        self.token_type = np.dtype(TOKEN_TYPES[self.type_code])
        self.shards: list[dict[str, int]] = []
        self.records: list[np.ndarray] = []

    def add(self, batch: Tokenized) -> None:
        records = np.zeros(len(batch.lengths), DOCUMENT)
        records["hash"] = np.array(batch.hashes, np.uint64)
        records["tokens"] = records["learned_tokens"] = batch.lengths
        records["learned_bytes"] = batch.learned_bytes
        self._append("bin", batch.ids.astype(self.token_type))
        if batch.mask is not None:
            self._append("mask", batch.mask)
            records["learned_tokens"] = np.add.reduceat(batch.mask, batch.lengths.cumsum() - batch.lengths, dtype=int)
        if batch.records:
            self._append("records", np.frombuffer(batch.records, "u1"))
        self.records.append(records)
        if sum(map(len, self.records)) >= SHARD_DOCUMENTS:
            self.finish_shard()

    def finish_shard(self) -> None:
        if not self.records:
            return
        records = np.concatenate(self.records)
        count = len(records)
        records["index"] = np.arange(count)
        records["start"] = records["tokens"].cumsum() - records["tokens"]
        header = INDEX_HEADER.pack(INDEX_MAGIC, 1, self.type_code, count, count + 1)
        offsets = records["start"] * self.token_type.itemsize
        self._append("idx", np.frombuffer(header, "u1"), records["tokens"], offsets, np.arange(count + 1, dtype="<i8"))
        records = records[np.argsort(records["hash"], kind="stable")]
        records["tokens_before"] = records["tokens"].cumsum() - records["tokens"]
        self._append("documents", records)
        self.shards.append({"documents": count, "tokens": int(records["tokens"].sum())})
        self.records = []

    def _append(self, suffix: str, *arrays: np.ndarray) -> None:
        with (self.folder / f"{len(self.shards)}.{suffix}").open("ab") as file:
            for array in arrays:
                file.write(np.ascontiguousarray(array).data)
