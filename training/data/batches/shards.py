"""A source's token files, and which of their documents are held out."""

from functools import cached_property
from math import isqrt

import numpy as np
from pydantic_core import from_json

from training.data.batches.megatron import FileArray, MegatronFile
from training.data.reading.pieces import SUMMARY
from training.data.tokenizing.layout import DOCUMENT, holdout_limit
from training.settings.resolved import SourceTokens

# A place in a shard is a pair (document, token). A run of documents is the two places between which it lies.
DOCUMENTS, TOKENS = 0, 1


class StoredShard:
    """Written by the tokenize stage. It is opened when first read from, since a corpus has thousands."""

    def __init__(self, prefix: str, documents: int, tokens: int, supervised: bool) -> None:
        self.prefix, self.size = prefix, (documents, tokens)
        self.table = FileArray(f"{prefix}.documents", DOCUMENT, documents)
        self.mask = FileArray(f"{prefix}.mask", bool, tokens) if supervised else None

    @cached_property
    def file(self) -> MegatronFile:
        return MegatronFile(self.prefix)

    def held_out_size(self, holdout: float) -> tuple[int, int]:
        if not holdout:
            return 0, 0
        # Hashes are uniform, so the border nearly always lies within the first window around its expected place.
        total = self.table.length
        expected, limit = int(holdout * total), np.uint64(holdout_limit(holdout))
        margin = 3 * isqrt(expected) + 8
        while True:
            start, stop = max(expected - margin, 0), min(expected + margin, total)
            records = self.table.read(start, stop)
            below = int(records["hash"].searchsorted(limit))
            if start + below == total:
                return self.size
            if (below or not start) and below < len(records):
                return start + below, int(records["tokens_before"][below])
            margin *= 4

    def held_out_runs(self, count: int) -> np.ndarray:
        records = self.table.read(0, count)
        records = records[np.argsort(records["index"])]
        index, start = records["index"], records["start"]
        return np.stack([index, start, index + 1, start + records["tokens"]], axis=1).reshape(-1, 2, 2)


class ForeignShard:
    """A user's own files of tokens. They hold no text to hash, so the holdout is their end, as in Megatron."""

    mask = None

    def __init__(self, prefix: str, tokens: str | None = None, header_bytes: int = 0) -> None:
        self.prefix, self.file = prefix, MegatronFile(prefix, tokens, header_bytes)
        self.size = (self.file.documents, self.file.tokens.length)

    def held_out_size(self, holdout: float) -> tuple[int, int]:
        count = round(holdout * self.size[DOCUMENTS])
        return count, self.size[TOKENS] - self.file.start_of(self.size[DOCUMENTS] - count)

    def held_out_runs(self, count: int) -> np.ndarray:
        first = self.size[DOCUMENTS] - count
        return np.array([[(first, self.file.start_of(first)), self.size]])


Shard = StoredShard | ForeignShard


def open_shards(source: SourceTokens) -> list[Shard]:
    shards: list[Shard] = [ForeignShard(prefix) for prefix in source.megatron]
    for entry in source.entries:
        summary = read_summary(entry)
        for number, size in enumerate(summary["shards"]):
            if entry in source.in_place:
                shards.append(ForeignShard(f"{entry}/{number}", source.in_place[entry], summary["header_bytes"]))
            else:
                shards.append(StoredShard(f"{entry}/{number}", size["documents"], size["tokens"], source.supervised))
    return shards


def read_summary(entry: str) -> dict:
    with open(f"{entry}/{SUMMARY}", "rb", buffering=0) as file:  # noqa: PTH123 (a Path costs more than the read)
        return from_json(file.read())
