import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
from collections import Counter

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest

from tests.data.support import data_files, expected_ids, prose, tokenized, write_jsonl
from training.data.reading import formats
from training.data.reading.documents import read_documents
from training.data.reading.pieces import cut
from training.errors import UserError
from training.settings.data import Source

TEXTS = ['Déjà "vu", twice', "one\u2028line\x85still", "two\nlines\twith a tab", "  indented 😀", *prose(40)]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS).encode()
PARAGRAPHS = "\n\n".join(TEXTS).encode() + b"\n"


def table_text(delimiter):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([("id", "text"), *enumerate(TEXTS)])
    return out.getvalue().encode()


def parquet(records):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), out, row_group_size=5)
    return out.getvalue()


def arrow(new_writer):
    out, table = io.BytesIO(), pyarrow.Table.from_pylist(RECORDS)
    with new_writer(out, table.schema) as writer:
        writer.write_table(table, max_chunksize=7)
    return out.getvalue()


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


TEXTUAL = {
    "a.jsonl": JSONL,
    "lines.json": JSONL,
    "a.json": json.dumps(RECORDS, indent=1).encode() + b"\n",
    "strings.json": json.dumps(TEXTS, ensure_ascii=False).encode(),
    "a.csv": table_text(","),
    "semicolons.csv": table_text(";"),
    "a.tsv": table_text("\t"),
    "a.txt": PARAGRAPHS,
}
BINARY = {
    "a.JSONL.GZ": gzip.compress(JSONL),
    "frames.jsonl.zst": zstd(JSONL[:100]) + zstd(JSONL[100:]),
    "a.csv.bz2": bz2.compress(table_text(",")),
    "a.txt.xz": lzma.compress(PARAGRAPHS),
    "a.parquet": parquet(RECORDS),
    "file.arrow": arrow(pyarrow.ipc.new_file),
    "stream.arrow": arrow(pyarrow.ipc.new_stream),
}
WAYS_TO_SAVE = {
    "bom": lambda data: codecs.BOM_UTF8 + data,
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "blank lines": lambda data: b"\n" + data + b"\n \n",
    "no last newline": lambda data: data.rstrip(b"\n"),
}


def read(root, name, data, piece_bytes=10**6, counts=None, **options):
    (root / name).write_bytes(data)
    source, counts = Source(path=name, **options), Counter() if counts is None else counts
    extents = [extent for piece in cut(source, data_files(source, root), piece_bytes) for extent in piece.extents]
    return [document.plain_text() for extent in extents for document in read_documents(extent, source, counts)]


@pytest.mark.parametrize("name", TEXTUAL | BINARY)
def test_every_format_gives_the_same_tokens(tmp_path, tokenizer, reference, name):
    (tmp_path / name).write_bytes((TEXTUAL | BINARY)[name])
    ids = tokenized(tmp_path, tokenizer, piece_bytes=1500, path=name, document="paragraph")
    assert ids == expected_ids(reference, TEXTS)


@pytest.mark.parametrize("name", TEXTUAL)
def test_however_it_was_saved_or_cut(tmp_path, name, monkeypatch):
    monkeypatch.setattr(formats, "BLOCK", 13)
    for way, save in WAYS_TO_SAVE.items():
        for piece_bytes in (7, 211, 10**6):
            assert read(tmp_path, name, save(TEXTUAL[name]), piece_bytes, document="paragraph") == TEXTS, way
    utf16 = TEXTUAL[name].decode().encode("utf-16")
    assert read(tmp_path, name, utf16, 211, document="paragraph", encoding="UTF-16") == TEXTS


def test_plain_text_by_file_and_by_line(tmp_path):
    assert read(tmp_path, "a.txt", b"a\r\n\r\nb\r\n") == ["a\n\nb"]
    assert read(tmp_path, "a.txt", b"a\r\n\r\nb\nc", 2, document="line") == ["a", "b", "c"]


def test_nested_fields(tmp_path):
    records = [{"instances": [{"output": text}], "score": float("nan")} for text in TEXTS]
    assert read(tmp_path, "a.parquet", parquet(records), text="instances[0].output") == TEXTS
    name = write_jsonl(tmp_path / "a.jsonl", records)
    assert read(tmp_path, name, (tmp_path / name).read_bytes(), text="instances[0].output") == TEXTS


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", JSONL + b'\n{"text": "cut', r"a.jsonl:46: not valid JSON"),
        ("a.jsonl", JSONL + b'{"body": "x"}', r"a.jsonl:45: no field 'text'; the record has: body"),
        ("a.jsonl", JSONL + b'{"text": ["x"]}', r"a.jsonl:45: the field 'text' must be text"),
        ("a.jsonl", JSONL + b'{"text": "caf\xe9"}', r"a.jsonl:45: not valid utf-8"),
        ("a.jsonl", JSONL + b'{"text": "\\ud83d"}', r"a.jsonl:45: "),
        ("a.json", b'["a",\n\n{"text":\n"\xe9"}]', r"a.json:3: not valid utf-8"),
        ("a.json", b'["a",\n"\\ud83d"]', r"a.json:2: holds half of a surrogate"),
        ("a.json", b'[{"text": "a"},\n{"text":\n oops}]', r"a.json:3: not valid JSON"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', r"a.json:2: not valid JSON"),
        ("a.txt", b"fine\ncaf\xe9\n", r"a.txt:2: not valid utf-8"),
        ("a.txt", "wide".encode("utf-16"), r"a.txt:1: this is a binary file.*UTF-16, `encoding`"),
        ("a.csv", b'id,text\n1,"two\nlines"\n2,b,c\n', r"a.csv:4: 3 columns"),
        ("a.csv", b'id,text\n1,"open\n2,b\n', r"a.csv:2: broken quoting"),
        ("a.csv", b"id|text\n1|a\n", r"a.csv:1: .*`delimiter`"),
        ("a.jsonl.gz", gzip.compress(JSONL)[:-20], r"a.jsonl.gz:\d+: cannot read on as gzip"),
        ("a.jsonl.zst", zstd(JSONL)[:-20], r"a.jsonl.zst:\d+: cannot read on as zstd"),
        ("a.parquet", parquet(RECORDS)[:-20], r"a.parquet: row 1: cannot read"),
        ("a.arrow", BINARY["stream.arrow"][:-50], r"a.arrow: row 43: cannot read"),
        ("a.parquet", parquet([{"body": "x"}]), r"a.parquet: row 1: no field 'text'; the record has: body"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_file_and_line(tmp_path, name, data, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, data, piece_bytes=900)


def test_skipping_is_counted_and_does_not_hide_a_truncated_archive(tmp_path):
    data = b'{"text": "a"}\n{oops\n{"text": " "}\n{"text": null}\n{"text": "\xff"}\n"' + b"x" * 99 + b'"\n{"text": "b"}'
    counts = Counter()
    assert read(tmp_path, "a.jsonl", data, counts=counts, skip_bad_records=True, max_document_bytes=50) == ["a", "b"]
    assert counts == {"bad_records": 3, "empty_documents": 2}
    with pytest.raises(UserError, match="gzip"):
        read(tmp_path, "a.jsonl.gz", gzip.compress(JSONL)[:-20], skip_bad_records=True)


@pytest.mark.parametrize(
    ("name", "start"), [("a.txt", b""), ("a.jsonl", b'"'), ("a.json", b'["'), ("a.csv", b"text\n")]
)
def test_an_oversized_document_is_refused_before_its_end(tmp_path, name, start):
    # Reading on to the end would report the truncated archive instead.
    data = gzip.compress(start + b"word " * 200_000)[:-20]
    with pytest.raises(UserError, match="larger than `max_document_bytes`"):
        read(tmp_path, f"{name}.gz", data, max_document_bytes=1000)


def test_python_documentation_is_a_source(tmp_path):
    source = Source(format="python")
    [piece] = cut(source, data_files(source, tmp_path), 1000)
    texts = [document.content for document in read_documents(piece.extents[0], source, Counter())]
    assert len(set(texts)) == len(texts) > 100
    assert any(text.startswith('The "assert" statement') for text in texts)
