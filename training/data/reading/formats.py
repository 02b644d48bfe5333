"""A reader per file format. Each yields (line or row number, record), or a BadRecord that can be skipped."""

import csv
import json
import re
import runpy
import string
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby, islice
from typing import Any

import ijson
from pydantic_core import from_json

from training.data.reading.fields import (
    BadRecord,
    columns_read,
    columns_used,
    fields_used,
    half_a_pair,
    respelled,
    too_large,
)
from training.data.reading.pieces import Extent
from training.data.reading.streams import BLOCK, open_bytes, open_text
from training.settings.data import Source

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
    """Looks only as far as the first document may reach."""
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
    lines = _lines(extent, source)
    return ((number, line) for number, line in lines if isinstance(line, BadRecord) or not line.isspace())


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


def _unencodable(record: Any, source: Source) -> BadRecord | None:
    try:
        json.dumps(record, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        character = error.object[error.start]
        return _undecodable(character, source) if "\udc80" <= character <= "\udcff" else half_a_pair(character)
    return None


def read_json(extent: Extent, source: Source) -> Records:
    """An array of records; or records one after the other, since many `.json` files are JSON Lines."""
    if not (beginning := _beginning(extent, source).lstrip()):
        return
    is_array, parsed = beginning.startswith("["), ijson.sendable_list()
    # ijson's C parser would refuse integers of 64 bits, and put a question mark for half of a surrogate pair.
    parser = ijson.get_backend("python").items_coro(
        parsed, "item" * is_array, multiple_values=not is_array, use_float=True
    )
    line, first_line, size, part = 1, 0, 0, ""
    with open_text(extent, source) as text:
        try:
            while more := text.readline(BLOCK):
                line, part, size = line + part.endswith("\n"), more, size + len(more)
                first_line = first_line or line * bool(part.strip("[, \t\n"))
                parser.send(part.encode(errors="backslashreplace"))  # a byte that is not text gets to its record
                for record in parsed:
                    yield first_line or line, _unencodable(record, source) or record
                    first_line = size = 0
                parsed.clear()
                if size > source.max_document_bytes + BLOCK:
                    raise BrokenFile(first_line, too_large(source))
            parser.close()
        except ijson.JSONError as error:
            raise BrokenFile(line, f"not valid JSON: {error}") from None
    yield from ((line, record) for record in parsed)


def _find_header(extent: Extent, source: Source, declared: str | None) -> tuple[int, str]:
    """How many lines stand above the header, and the delimiter. The header is the line that names the most fields.

    Spreadsheets in many countries write semicolons, and people write a title above the table.
    """
    choices = source.delimiter or declared or ("\t,;" if extent.format == "tsv" else ",;\t")
    lines = [(above, line) for above, line in enumerate(_beginning(extent, source).split("\n")) if line.strip('" \t,;')]

    def fields(line: str, delimiter: str) -> int:
        return len(columns_used(source, respelled(source, [name.strip(' "') for name in line.split(delimiter)])))

    lines = lines[1:] if declared else lines
    found = [(fields(line, each), above, each) for above, line in lines[:TITLE_LINES] for each in choices]
    _, above, delimiter = max(found, key=lambda each: each[0], default=(0, 0, choices[0]))
    # Anything fuller than a title may be data, in a table without a header.
    titles = [line for number, line in lines if number < above]
    is_title = all(sum(map(bool, next(csv.reader([line], delimiter=delimiter)))) < 2 for line in titles)
    return above if is_title else int(bool(declared)), delimiter


def _csv_rows(extent: Extent, source: Source) -> Iterator[tuple[int, list[str]]]:
    """From the header on, each with the line on which it begins."""
    csv.field_size_limit(source.max_document_bytes)
    declared = _SEPARATOR_LINE.match(_beginning(extent, source))
    above, delimiter = _find_header(extent, source, declared and declared[1])
    with open_text(extent, source) as text:
        lines = iter(lambda: text.readline(2 * source.max_document_bytes), "")
        rows, line = csv.reader(islice(lines, above, None), delimiter=delimiter, strict=True), above + 1
        try:
            for row in rows:
                yield line, row
                line = above + rows.line_num + 1
        except csv.Error as error:
            problem = too_large(source) if "field limit" in str(error) else f"broken quoting: {error}"
            raise BrokenFile(line, problem) from None


def read_csv(extent: Extent, source: Source) -> Records:
    header: list[str] = []
    for line, row in _csv_rows(extent, source):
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
