"""Flat files of token ids that were made elsewhere. They stay where they are, and the store holds only an index."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from training.data.tokenizing.layout import INDEX_HEADER, INDEX_MAGIC, TOKEN_TYPES
from training.data.tokenizing.pipeline import Pipeline
from training.errors import UserError
from training.settings.data import Source

BLOCK_TOKENS = 1 << 22
LONGEST_DOCUMENT = 1 << 30  # an index holds lengths in 32 bits
# llm.c's header is 256 integers: one of these, a version, and the number of tokens.
LLM_C_TYPES, LLM_C_HEADER = {20240520: "<u2", 20240801: "<u4"}, 1024


class Layout(NamedTuple):
    dtype: np.dtype
    offset: int = 0
    tokens: int | None = None
    """Their number, if the file says it."""


def index_token_file(path: Path, source: Source, pipeline: Pipeline, folder: Path) -> dict[str, Any]:
    """Writes `0.idx`, in Megatron's format, and returns what else a reader needs."""
    dtype, offset, announced = _layout(path, source)
    count, rest = divmod(path.stat().st_size - offset, dtype.itemsize)
    if rest or announced not in (None, count):
        expected = f"the {announced:,} tokens that it announces" if announced else "a whole number of tokens"
        raise UserError(
            f"{path}: its size is not that of {expected} of type {dtype}; is it truncated, or `dtype` wrong?"
        )
    # An id beyond 2^31 is refused by the check anyway, so a signed type serves for an unsigned one.
    stored_as = "<u2" if dtype == "<u2" else dtype.str.replace("u4", "i4").replace("u8", "i8").replace("|", "")
    if not (codes := [code for code, name in TOKEN_TYPES.items() if name == stored_as]):
        raise UserError(f"{path}: it holds {dtype}, and token ids are integers in little-endian order")
    documents = _write_index(_document_lengths(path, dtype, offset, count, pipeline), codes[0], dtype.itemsize, folder)
    return {"shards": [{"documents": documents, "tokens": count}] if count else [], "header_bytes": offset}


def _layout(path: Path, source: Source) -> Layout:
    told = _told_by_the_file(path)
    if told and source.dtype and np.dtype(source.dtype).itemsize != told.dtype.itemsize:
        raise UserError(f"{path} says that it holds {told.dtype}, but the source has `dtype: {source.dtype}`")
    if not told and not source.dtype:
        raise UserError(
            f"{path} does not say how wide its ids are; give the source a `dtype`, such as uint16 or uint32"
        )
    return told or Layout(np.dtype(source.dtype))


def _told_by_the_file(path: Path) -> Layout | None:
    with path.open("rb") as file:
        start = file.read(12).ljust(12, b"\0")
    if start.startswith(b"\x93NUMPY"):  # OLMo's files have this extension, but no header
        try:
            array = np.load(path, mmap_mode="r")
        except ValueError as error:
            raise UserError(f"{path}: not an array of token ids: {error}") from None
        if not array.flags.c_contiguous:
            raise UserError(f"{path}: the array is stored column by column; save it with order='C'")
        return Layout(array.dtype, array.offset, array.size)
    magic, _, count = struct.unpack("<3i", start)
    if magic in LLM_C_TYPES:
        return Layout(np.dtype(LLM_C_TYPES[magic]), LLM_C_HEADER, count)
    ends = path.with_name(f"{path.name}.index")  # datatrove's: where each document ends
    if path.suffix.lower() == ".ds" and ends.is_file() and ends.stat().st_size >= 8:
        count = int(np.fromfile(ends, "<u8", offset=ends.stat().st_size - 8)[0])
        return Layout(np.dtype("<u4" if path.stat().st_size > 2 * count else "<u2"), 0, count)
    return None


def _document_lengths(path: Path, dtype: np.dtype, offset: int, count: int, pipeline: Pipeline) -> Iterator[np.ndarray]:
    """A document ends with EOS. In llm.c's files, which may be cut anywhere, it begins with that or with BOS."""
    begun, marker, after = 0, pipeline.eos, 1
    for first in range(0, count, BLOCK_TOKENS):
        ids = np.fromfile(path, dtype, min(BLOCK_TOKENS, count - first), offset=offset + first * dtype.itemsize)
        if first == 0:
            _require_right_width(path, ids)
            ends_with_eos = np.fromfile(path, dtype, 1, offset=offset + (count - 1) * dtype.itemsize)[0] == marker
            if pipeline.bos is not None and pipeline.bos in ids and (ids[0] == pipeline.bos or marker not in ids):
                marker, after = pipeline.bos, 0
            elif ids[0] == marker or (offset == LLM_C_HEADER and not ends_with_eos):
                after = 0
        borders, last = np.flatnonzero(ids == marker) + after + first, first + len(ids)
        if last == count or (not len(borders) and last - begun > LONGEST_DOCUMENT):
            borders = np.append(borders, last)
        lengths = np.diff(borders, prepend=begun)
        begun += int(lengths.sum())
        yield lengths[lengths > 0]


def _require_right_width(path: Path, ids: np.ndarray) -> None:
    """Read too narrowly, each id falls into a lower half and an upper one that is nearly always zero."""
    if len(ids) >= 32 and ids[1::2].max() <= 3 < ids[::2].max() and (ids[1::2] == 0).mean() > 0.5:
        raise UserError(f"{path}: read as {ids.dtype}, every second id is next to zero; `dtype` must be wider")


def _write_index(blocks: Iterator[np.ndarray], type_code: int, width: int, folder: Path) -> int:
    """Returns the number of documents. Their lengths are read back from the file, so memory stays flat."""
    with (folder / "0.idx").open("w+b") as index:
        index.seek(INDEX_HEADER.size)
        documents = sum(index.write(lengths.astype("<i4").data) for lengths in blocks) // 4
        position = 0
        for first in range(0, documents, BLOCK_TOKENS):
            index.seek(INDEX_HEADER.size + 4 * first)
            lengths = np.frombuffer(index.read(4 * min(BLOCK_TOKENS, documents - first)), "<i4").astype("<i8")
            index.seek(0, 2)
            index.write(((position + lengths.cumsum() - lengths) * width).data)
            position += int(lengths.sum())
        for first in range(0, documents + 1, BLOCK_TOKENS):
            index.write(np.arange(first, min(first + BLOCK_TOKENS, documents + 1), dtype="<i8").data)
        index.seek(0)
        index.write(INDEX_HEADER.pack(INDEX_MAGIC, 1, type_code, documents, documents + 1))
    return documents
