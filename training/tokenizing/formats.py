"""A reader per file format. Each yields (line or row number, record), with a BadRecord for one that it can pass."""

import csv
import json
import re
import runpy
import string
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby, islice
from typing import IO, Any

from pydantic_core import from_json

from training.settings.data import Source
from training.tokenizing.fields import (
    BadRecord,
    columns_read,
    columns_used,
    fields_used,
    half_a_pair,
    respelled,
    too_large,
)
from training.tokenizing.pieces import Extent
from training.tokenizing.streams import BLOCK, open_bytes, open_text

Records = Iterator[tuple[int, Any]]
ROWS_AT_ONCE = 256
END_OF_TEXT = "<|endoftext|>"
TITLE_LINES = 10  # above a table's header
# Random bytes are a tenth control characters, and token ids more. Text has next to none beside white space and escapes.
_CONTROL_CHARACTER, BINARY_SHARE = re.compile(r"[\x00-\x06\x0e-\x1a]"), 0.03
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\1*\n', re.IGNORECASE)  # Excel's


class BrokenFile(Exception):
    """Reading cannot go on past this line, so `skip_bad_records` does not apply."""

    def __init__(self, line: int, problem: object) -> None:
        super().__init__(problem)
        self.line = line


def _undecodable(text: str, source: Source) -> BadRecord | None:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError:
        return BadRecord(f"not valid {source.encoding}; save the file as UTF-8, or set the source's `encoding`")
    return None


def _lines(extent: Extent, source: Source) -> Iterator[tuple[int, str | BadRecord]]:
    """Never holds more than the size limit, however long a line is."""
    limit = source.max_document_bytes
    with open_text(extent, source) as text:
        for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
            if len(line) > limit and not line.endswith("\n"):
                yield number, too_large(source)
                while (rest := text.readline(BLOCK)) and not rest.endswith("\n"):
                    pass
            else:
                yield number, _undecodable(line, source) or line


def _is_blank(line: str | BadRecord) -> bool:
    return isinstance(line, str) and not line.strip(string.whitespace)


def _joined(lines: Iterable[tuple[int, str | BadRecord]], source: Source) -> tuple[int, str | BadRecord]:
    kept: list[str] = []
    first = size = 0
    for number, line in lines:
        if isinstance(line, BadRecord):
            return number, line
        first, size = first or number, size + len(line)
        if size > source.max_document_bytes + 1:
            return first, too_large(source)
        kept.append(line)
    return first, "".join(kept).strip("\n")


def _beginning(extent: Extent, source: Source) -> str:
    """Empty for an extent that does not begin its file."""
    with open_text(extent, source) as text:
        return "" if extent.start else text.read(BLOCK)


def _separated(extent: Extent, source: Source, separator: str) -> Records:
    line, held, is_too_large = 1, "", False
    with open_text(extent, source) as text:
        while True:
            block = text.read(max(BLOCK, len(held)))
            *documents, held = (held + block).split(separator)
            for document in documents if block else [*documents, held]:
                problem = too_large(source) if is_too_large else _undecodable(document, source)
                yield line + len(document) - len(document.lstrip("\n")), problem or document.strip("\n")
                line, is_too_large = line + document.count("\n") + separator.count("\n"), False
            if not block:
                return
            if len(held) > source.max_document_bytes + BLOCK:
                line, held, is_too_large = line + held[:-BLOCK].count("\n"), held[-BLOCK:], True


def read_text(extent: Extent, source: Source) -> Records:
    beginning = _beginning(extent, source)
    if len(_CONTROL_CHARACTER.findall(beginning)) > max(3, BINARY_SHARE * len(beginning)):
        raise BrokenFile(
            1, "this is a binary file, not text. For token ids set `format: tokens`; for UTF-16, `encoding`"
        )
    if source.separator or (source.separator is None and source.document == "file" and _has_marker(extent, source)):
        yield from _separated(extent, source, source.separator or END_OF_TEXT)
        return
    for number, record in _by_lines(extent, source):
        if source.separator is None and isinstance(record, str) and END_OF_TEXT in record:
            yield from ((number, part.strip("\n")) for part in record.split(END_OF_TEXT) if part.strip())
        else:
            yield number, record


def _has_marker(extent: Extent, source: Source) -> bool:
    """As far as a document may go."""
    with open_text(extent, source) as text:
        return END_OF_TEXT in text.read(min(source.max_document_bytes + len(END_OF_TEXT), 1 << 27))


def _by_lines(extent: Extent, source: Source) -> Records:
    lines = _lines(extent, source)
    if source.document == "file":
        yield _joined(lines, source)
    elif source.document == "line":
        yield from (_joined([line], source) for line in lines if not _is_blank(line[1]))
    else:
        runs = groupby(lines, key=lambda line: _is_blank(line[1]))
        yield from (_joined(run, source) for blank, run in runs if not blank)


def read_jsonl(extent: Extent, source: Source) -> Records:
    """The lines are left to `parse_json_line`, which other cores can do."""
    if re.match(r"\s*\[\s*(\{|\n|$)", _beginning(extent, source)):
        raise BrokenFile(
            1, "it begins with a JSON array, and JSON Lines has an object on each line; set `format: json`"
        )
    return (
        (number, line) for number, line in _lines(extent, source) if isinstance(line, BadRecord) or not line.isspace()
    )


def parse_json_line(line: str) -> Any:
    try:
        return from_json(line.rstrip(), cache_strings="keys")
    except ValueError as error:
        problem = BadRecord(f"not valid JSON: {re.sub(r'line [0-9]+ ', '', str(error))}")
    try:
        json.dumps(json.loads(line), ensure_ascii=False).encode()  # Python's own parser lets half a pair through
    except UnicodeEncodeError as error:
        problem = half_a_pair(error.object[error.start])
    except ValueError:
        pass
    raise problem


class _JsonValues:
    """JSON values and punctuation from a stream that need not fit into memory."""

    _space = re.compile(r"\s*")
    _decoder = json.JSONDecoder()

    def __init__(self, text: IO[str], source: Source) -> None:
        self.text, self.source = text, source
        self.buffer, self.position, self.line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not white space; empty at the end."""
        while True:
            self._advance(self._space.match(self.buffer, self.position).end())  # type: ignore[union-attr]
            if self.position < len(self.buffer) or not self._read_more():
                return self.buffer[self.position : self.position + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.position += found
        return found

    def record(self) -> tuple[int, Any]:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                oversized = len(self.buffer) - self.position > self.source.max_document_bytes
                if not oversized and self._read_more():
                    continue
                # Against the end of the buffer, a sound record looks broken too.
                if oversized and (error.msg.startswith("Unterminated") or len(error.doc) - error.pos < 10):
                    raise BrokenFile(self.line, too_large(self.source)) from None
                self._advance(error.pos)
                problem = _undecodable(error.doc[error.pos : error.pos + 1], self.source)
                raise BrokenFile(self.line, problem or f"not valid JSON: {error.msg}") from None
            record = self.line, _undecodable(self.buffer[self.position : end], self.source) or value
            self._advance(end)
            return record

    def _advance(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        if more := self.text.read(max(BLOCK, len(self.buffer) - self.position)):
            self.buffer, self.position = self.buffer[self.position :] + more, 0
        return bool(more)


def read_json(extent: Extent, source: Source) -> Records:
    """An array of records; or records one after the other, since many `.json` files are JSON Lines."""
    with open_text(extent, source) as text:
        values = _JsonValues(text, source)
        if not values.take("["):
            while values.peek():
                yield values.record()
            return
        while not values.take("]"):
            yield values.record()
            if not values.take(",") and values.peek() != "]":
                raise BrokenFile(values.line, "not valid JSON: expected ',' or ']'")
        if values.peek():
            raise BrokenFile(values.line, "more follows the end of the JSON array")


def _find_header(extent: Extent, source: Source, declared: str | None) -> tuple[int, str]:
    """The number of lines above the one that has the most of the source's fields, and the delimiter with which it has.

    Spreadsheets in many countries write semicolons, and people write a title above the table.
    """
    choices = source.delimiter or declared or ("\t,;" if extent.format == "tsv" else ",;\t")
    lines = [(above, line) for above, line in enumerate(_beginning(extent, source).split("\n")) if line.strip('" \t,;')]

    def fields(line: str, delimiter: str) -> int:
        return len(columns_used(source, respelled(source, [name.strip(' "') for name in line.split(delimiter)])))

    found = [
        (fields(line, each), above, each) for above, line in lines[bool(declared) :][:TITLE_LINES] for each in choices
    ]
    _, above, delimiter = max(found, key=lambda each: each[0], default=(0, 0, choices[0]))
    # Anything fuller than a title may be data, in a table without a header.
    titles = [line for number, line in lines[bool(declared) :] if number < above]
    is_title = all(sum(map(bool, next(csv.reader([line], delimiter=delimiter)))) < 2 for line in titles)
    return above if is_title else int(bool(declared)), delimiter


def read_csv(extent: Extent, source: Source) -> Records:
    csv.field_size_limit(source.max_document_bytes)
    declared = _SEPARATOR_LINE.match(_beginning(extent, source))
    above, delimiter = _find_header(extent, source, declared and declared[1])
    header: list[str] = []
    with open_text(extent, source) as text:
        lines: Iterator[str] = iter(lambda: text.readline(2 * source.max_document_bytes), "")
        lines = chain(["\n" for _ in islice(lines, above)], lines)  # so that the lines keep their numbers
        rows = csv.reader(lines, delimiter=delimiter, strict=True)
        while True:
            line = rows.line_num + 1
            try:
                row = next(rows, None)
            except csv.Error as error:
                problem = too_large(source) if "field limit" in str(error) else f"broken quoting: {error}"
                raise BrokenFile(line, problem) from None
            if row is None:
                return
            content = "".join(row)
            if not content.strip() and (len(row) != len(header) or not header):
                continue
            if not header:
                header = _header(row, line, source)
            elif len(row) != len(header):
                yield line, BadRecord(f"{len(row)} columns, but the header has {len(header)}")
            else:
                yield line, _undecodable(content, source) or dict(zip(header, row, strict=True))


def _header(row: list[str], line: int, source: Source) -> list[str]:
    if problem := _undecodable("".join(row), source):
        raise BrokenFile(line, problem)
    names = respelled(source, [name.strip() for name in row])
    used = columns_used(source, names)
    if not used:
        raise BrokenFile(line, f"the header {names} lacks {fields_used(source)}; check the names, and `delimiter`")
    if len(set(used)) < len(used):
        raise BrokenFile(line, f"the header {names} names a column twice")
    return names


def _rows(batches: Iterable[Any], first: int) -> Records:
    slices = (batch.slice(at, ROWS_AT_ONCE) for batch in batches for at in range(0, len(batch), ROWS_AT_ONCE))
    return enumerate(chain.from_iterable(rows.to_pylist() for rows in slices), first)


def read_parquet(extent: Extent, source: Source) -> Records:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(extent.file.path, buffer_size=1 << 20, pre_buffer=False) as file:
        columns = columns_read(source, file.schema_arrow.names)
        first = 1
        for group in range(file.num_row_groups):
            if extent.start <= group * extent.file.size // file.num_row_groups < extent.stop:
                yield from _rows(file.iter_batches(ROWS_AT_ONCE, [group], columns, use_threads=False), first)
            first += file.metadata.row_group(group).num_rows


def read_arrow(extent: Extent, source: Source) -> Records:
    import pyarrow.ipc

    with open_bytes(extent) as file:
        has_footer = file.read(6) == b"ARROW1"
    with open_bytes(extent) as file:
        if has_footer:
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pyarrow.ipc.open_stream(file)
        columns = columns_read(source, reader.schema.names)
        yield from _rows((batch.select(columns) for batch in batches), 1)


def read_python(extent: Extent, source: Source) -> Records:
    """The sections of `help()`'s topics. Many occur in several topics; each is taken once."""
    topics = runpy.run_path(extent.file.path)["topics"]
    heading = re.compile(r"\n\n(?=.+\n[*=~-]{4,}\n)")
    sections = (section.strip() for name in sorted(topics) for section in heading.split(topics[name]))
    return enumerate(dict.fromkeys(sections), 1)


READERS: dict[str, Callable[[Extent, Source], Records]] = {
    "text": read_text,
    "jsonl": read_jsonl,
    "json": read_json,
    "csv": read_csv,
    "tsv": read_csv,
    "parquet": read_parquet,
    "arrow": read_arrow,
    "python": read_python,
}
