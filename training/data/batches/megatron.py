"""Reading Megatron's `.bin` and `.idx` in place. Nothing is mapped or loaded whole, however large they are."""

import os
from bisect import bisect_left
from pathlib import Path
from typing import Any

import numpy as np

from training.data.tokenizing.layout import INDEX_HEADER, INDEX_MAGIC, TOKEN_TYPES
from training.errors import UserError

SEARCH_BLOCK = 2048


class FileArray:
    """An array that stays in its file."""

    def __init__(self, path: str, dtype: Any, length: int, offset: int = 0) -> None:
        self.path, self.dtype, self.length, self.offset = path, np.dtype(dtype), length, offset
        self.end = offset + length * self.dtype.itemsize

    def read(self, start: int, stop: int) -> np.ndarray:
        size = (stop - start) * self.dtype.itemsize
        descriptor = os.open(self.path, os.O_RDONLY)  # Not kept open: a corpus has more files than a process may hold.
        try:
            data = os.pread(descriptor, size, self.offset + start * self.dtype.itemsize)
        finally:
            os.close(descriptor)
        if len(data) < size:
            raise UserError(f"{self.path} ends early: it is truncated, or has changed since the run began")
        return np.frombuffer(data, self.dtype)

    def item(self, index: int) -> int:
        return int(self.read(index, index + 1)[0])

    def count_below(self, value: int) -> int:
        """For a sorted array. Bisects only down to a block, since a read costs much the same up to that size."""
        blocks = range(0, self.length, SEARCH_BLOCK)
        start = max(bisect_left(blocks, value, key=self.item) - 1, 0) * SEARCH_BLOCK
        return start + int(self.read(start, min(start + SEARCH_BLOCK, self.length)).searchsorted(value))


class MegatronFile:
    def __init__(self, prefix: str, tokens: str | None = None, header_bytes: int = 0) -> None:
        """`tokens` is the file that the index describes, if that does not lie beside it."""
        index, tokens = f"{prefix}.idx", tokens or f"{prefix}.bin"
        token_type, sequences, borders = _read_header(index)
        self.lengths = FileArray(index, "<i4", sequences, INDEX_HEADER.size)
        self.offsets = FileArray(index, "<i8", sequences, self.lengths.end)
        self.first_sequences = FileArray(index, "<i8", borders, self.offsets.end)
        self.documents = borders - 1
        if Path(index).stat().st_size < self.first_sequences.end:
            raise UserError(f"{index} is truncated: too short for the {sequences:,} sequences that it announces")
        if borders < 1 or self.first_sequences.item(borders - 1) != sequences:
            raise UserError(f"{index}: its documents do not end with its last sequence")
        self.width = token_type.itemsize
        size = self.offsets.item(sequences - 1) + self.lengths.item(sequences - 1) * self.width if sequences else 0
        if (actual := Path(tokens).stat().st_size - header_bytes) != size:
            raise UserError(f"{tokens} has {actual:,} bytes, but its index describes {size:,}")
        self.tokens = FileArray(tokens, token_type, size // self.width, header_bytes)

    def start_of(self, document: int) -> int:
        """The position of a document's first token; for one past the last document, the number of tokens."""
        sequence = self.first_sequences.item(document)
        return self.offsets.item(sequence) // self.width if sequence < self.offsets.length else self.tokens.length

    def document_lengths(self, start: int, stop: int) -> np.ndarray:
        sequences = self.first_sequences.read(start, stop + 1)
        lengths = self.lengths.read(int(sequences[0]), int(sequences[-1]))
        return np.diff(np.concatenate([[0], lengths.cumsum()])[sequences - sequences[0]])

    def starts_between(self, start: int, stop: int) -> np.ndarray:
        """The positions in this range at which a document begins."""
        first, last = (self.offsets.count_below(position * self.width) for position in (start, stop))
        sequences = self.first_sequences.read(*map(self.first_sequences.count_below, (first, last)))
        return self.offsets.read(first, last)[sequences - first] // self.width


def _read_header(index: str) -> tuple[np.dtype, int, int]:
    with Path(index).open("rb", buffering=0) as file:
        header = file.read(INDEX_HEADER.size)
    if header.startswith(b"TNTIDX"):
        raise UserError(f"{index} is in Megatron's legacy TNTIDX format; preprocess it again with `mmap`")
    if len(header) < INDEX_HEADER.size or not header.startswith(INDEX_MAGIC):
        raise UserError(f"{index} is not a Megatron index")
    _, version, type_code, sequences, borders = INDEX_HEADER.unpack(header)
    if version != 1:
        raise UserError(f"{index} has version {version} of Megatron's format; only version 1 is known")
    if type_code not in TOKEN_TYPES:
        raise UserError(f"{index}: type code {type_code} is not an integer type, so these are not token ids")
    return np.dtype(TOKEN_TYPES[type_code]), sequences, borders
