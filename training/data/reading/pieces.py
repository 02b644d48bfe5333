"""Cutting a source into pieces, each of which is tokenized and stored on its own."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from pydantic import BaseModel

from training.data.reading.files import TOKEN_TABLES, DataFile, detect
from training.settings.data import Source

# Up to this many files, none shares a piece. Above it, a piece holds about this many at most.
FEW_FILES = 256
SUMMARY = "summary.json"  # in the entry of a piece
FLAT_TOKENS = "tokens"  # an extent's format
# From this size on, a file that cannot be cut pays for the start of further processes.
SHARED_OUT_BYTES = 16_000_000
# Written into a piece's summary, so that store/migrations can tell by which rules it was read.
CHAT_VERSION, READING_VERSION = 2, 3


class Extent(BaseModel, frozen=True):
    """The records of a file that begin between two byte offsets."""

    file: DataFile
    format: str
    compression: str | None
    start: int
    stop: int

    @property
    def is_table(self) -> bool:
        return self.format in ("parquet", "arrow")


class Piece(BaseModel, frozen=True):
    extents: list[Extent]

    @property
    def size(self) -> int:
        return sum(extent.stop - extent.start for extent in self.extents)

    @property
    def is_read_in_place(self) -> bool:
        return self.extents[0].format == FLAT_TOKENS

    @property
    def wants_workers(self) -> bool:
        largest = max(self.extents, key=lambda extent: extent.stop - extent.start)
        is_whole_file = largest.stop - largest.start == largest.file.size and not self.is_read_in_place
        return is_whole_file and largest.file.size >= SHARED_OUT_BYTES * (1 if largest.compression else 20)

    def paths(self) -> list[str]:
        return [extent.file.path for extent in self.extents]

    def identity(self) -> list[Any]:
        return [[each.file.sha256, each.format, each.compression, each.start, each.stop] for each in self.extents]


def cut(source: Source, files: list[DataFile], piece_bytes: int) -> list[Piece]:
    """Pieces whose documents, one after the other, are those of the files. No file is read."""
    if source.format == "megatron":
        return []
    extents = [extent for file in files for extent in _split(source, whole(source, file), piece_bytes)]
    if len(files) <= FEW_FILES or source.format == "tokens":
        return [Piece(extents=[extent]) for extent in extents]
    return [Piece(extents=group) for group in _group(extents, piece_bytes) if group]


def whole(source: Source, file: DataFile) -> Extent:
    detected, compression = detect(file.path)
    chosen = detected or "text" if source.format == "auto" else source.format
    if source.format == "tokens":
        chosen = detected if detected in TOKEN_TABLES else FLAT_TOKENS
    return Extent(file=file, format=chosen, compression=compression, start=0, stop=file.size)


def _split(source: Source, extent: Extent, piece_bytes: int) -> list[Extent]:
    by_lines = extent.format == "jsonl" or (extent.format == "text" and source.document != "file")
    can_seek = not extent.compression and (extent.format == "parquet" or (by_lines and source.encoding == "utf-8"))
    count = -(-extent.stop // piece_bytes)
    if count <= 1 or not can_seek:
        return [extent]
    borders = [extent.stop * index // count for index in range(count + 1)]
    return [extent.model_copy(update={"start": start, "stop": stop}) for start, stop in pairwise(borders)]


def _group(extents: list[Extent], piece_bytes: int) -> Iterator[list[Extent]]:
    """A file's own hash decides whether a group ends with it, so a changed file leaves distant groups as they were."""
    group: list[Extent] = []
    filled = 0.0
    for extent in extents:
        weight = max((extent.stop - extent.start) / piece_bytes, 1 / FEW_FILES)
        if weight > 0.5:
            yield from (group, [extent])
            group, filled = [], 0.0
            continue
        group.append(extent)
        filled += weight
        if filled >= 2 or int(extent.file.sha256[:8], 16) < weight * 16**8:
            yield group
            group, filled = [], 0.0
    yield group
