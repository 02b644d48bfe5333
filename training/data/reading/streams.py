"""Opening an extent of a file as text."""

import bz2
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from training.data.reading.pieces import Extent
from training.settings.data import Source

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK = 1 << 16
LONGEST_WINDOW_BITS = 31  # as `zstd --long=31` makes it
DECOMPRESSION_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)
DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    "gzip": gzip.open,
    "zstd": partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: LONGEST_WINDOW_BITS}),
    "bzip2": bz2.open,
    "xz": lzma.open,
}


class _Slice(io.RawIOBase):
    """The next `size` bytes of a file."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self.file, self.left = file, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.file.read(min(len(buffer), self.left))
        buffer[: len(data)] = data
        self.left -= len(data)
        return len(data)


def open_bytes(extent: Extent) -> Any:
    path = Path(extent.file.path)
    return DECOMPRESSORS[extent.compression](path) if extent.compression else path.open("rb")


@contextmanager
def open_text(extent: Extent, source: Source) -> Iterator[IO[str]]:
    """Line ends become LF. Bytes that do not decode become surrogates, so that only their record is bad."""
    encoding = "utf-8-sig" if source.encoding == "utf-8" and extent.start == 0 else source.encoding
    with open_bytes(extent) as file:
        stream = file
        if extent.stop - extent.start < extent.file.size:
            start, stop = (_record_start(file, offset, extent, source) for offset in (extent.start, extent.stop))
            file.seek(start)
            stream = io.BufferedReader(_Slice(file, stop - start), BLOCK)
        with io.TextIOWrapper(stream, encoding, errors="surrogateescape") as text:
            yield text


def lines_before(extent: Extent, source: Source) -> int:
    """How many lines of the file precede the extent. Slow: for error messages."""
    if extent.start == 0:
        return 0
    with open_text(extent.model_copy(update={"start": 0, "stop": extent.start}), source) as text:
        return sum(block.count("\n") for block in iter(lambda: text.read(BLOCK), ""))


def _record_start(file: IO[bytes], offset: int, extent: Extent, source: Source) -> int:
    """Where a record begins, at or after `offset`. Neighbouring extents agree on it."""
    if offset == 0:
        return 0
    file.seek(offset - 1)
    _skip_line(file)
    while extent.format == "text" and source.document == "paragraph" and _skip_line(file):
        pass
    return file.tell()


def _skip_line(file: IO[bytes]) -> bool:
    """Moves past the next LF. False if there was only white space before it."""
    filled = False
    while block := file.readline(BLOCK):
        filled = filled or not block.isspace()
        if block.endswith(b"\n"):
            break
    return filled
