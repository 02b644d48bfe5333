"""Corpora as other tools write them."""

import csv
import gzip
import json
import struct
from collections import Counter

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from xxhash import xxh3_64_intdigest

from tests.data.support import build, data_files, documents, expected_ids, prose, tokenized, write_jsonl
from training.data.batches.corpus import Corpus
from training.data.batches.megatron import MegatronFile
from training.data.batches.shards import read_summary
from training.data.reading import pieces
from training.data.reading.documents import read_documents
from training.data.reading.streams import zstd
from training.data.tokenizing import token_files, tokenize
from training.data.tokenizing.pipeline import Pipeline
from training.errors import UserError
from training.settings.data import Source
from training.trainer.preflight.data import DataCheck

TEXTS, EOS = prose(60), "<|endoftext|>"


def warnings(spec):
    return "\n".join(DataCheck(spec, None).report(embedding_rows=320, samples=spec.global_batch_size)["warnings"])


def flat(ids, dtype):
    return np.concatenate(ids).astype(dtype)


def llm_c(path, ids, magic, dtype):
    path.write_bytes(struct.pack("<3i", magic, 1, sum(map(len, ids))).ljust(1024, b"\0") + flat(ids, dtype).tobytes())


def datatrove(path, ids, dtype):
    flat(ids, dtype).tofile(path)
    np.cumsum(list(map(len, ids)), dtype="<u8").tofile(f"{path}.index")


WRITERS = {
    "nanogpt.bin": (lambda path, ids: flat(ids, "<u2").tofile(path), {"dtype": "uint16"}),
    "olmo.npy": (lambda path, ids: flat(ids, "<u4").tofile(path), {"dtype": "uint32"}),
    "array.npy": (lambda path, ids: np.save(path, flat(ids, np.int64)), {}),
    "gpt2.bin": (lambda path, ids: llm_c(path, ids, 20240520, "<u2"), {}),
    "llama.bin": (lambda path, ids: llm_c(path, ids, 20240801, "<u4"), {}),
    "narrow.ds": (lambda path, ids: datatrove(path, ids, "<u2"), {}),
    "wide.ds": (lambda path, ids: datatrove(path, ids, "<u4"), {}),
    "rows.parquet": (lambda path, ids: pyarrow.parquet.write_table(pyarrow.table({"input_ids": ids}), path), {}),
    "rows.jsonl": (lambda path, ids: write_jsonl(path, [{"input_ids": row, "labels": row} for row in ids]), {}),
}


@pytest.mark.parametrize("name", WRITERS)
def test_tokens_made_elsewhere_give_the_same_documents(tmp_path, tokenizer, reference, name, monkeypatch):
    monkeypatch.setattr(token_files, "BLOCK_TOKENS", 50)
    (write, settings), ids = WRITERS[name], expected_ids(reference, TEXTS)
    (tmp_path / "corpus").mkdir()
    write(tmp_path / "corpus" / name, ids)
    assert tokenized(tmp_path, tokenizer, path="corpus", format="tokens", **settings) == ids
    assert bool(list(tmp_path.glob(".store/*/*.bin"))) == name.startswith("rows")  # the others are read in place


def test_documents_that_begin_with_the_marker_as_in_llm_c(tmp_path, tokenizer, reference):
    ids = [[row[-1], *row[:-1]] for row in expected_ids(reference, TEXTS)]
    llm_c(tmp_path / "a.bin", ids, 20240520, "<u2")
    assert tokenized(tmp_path, tokenizer, path="a.bin", format="tokens") == ids


def test_labels_are_the_mask_and_padding_is_left_out(tmp_path, tokenizer):
    row = {"input_ids": [5, 6, 7, 8, 9, 1], "labels": [-100, -100, 7, 8, 9, -100], "attention_mask": [1, 1, 1, 1, 1, 0]}
    source = {"path": write_jsonl(tmp_path / "a.jsonl", [row]), "format": "tokens"}
    spec = build(tmp_path, tokenizer, sources={"a": source}, sequence_length=4)
    shard, start, stop = Corpus(spec.sources["a"]).document(0)
    assert shard.mask.read(start, stop).tolist() == [False, False, True, True, True]
    with pytest.raises(UserError, match="no row of `input_ids` holds the tokenizer's EOS"):
        warnings(spec)
    with pytest.raises(UserError, match=r"data.batching: the `labels` of a mask some tokens"):
        warnings(build(tmp_path, tokenizer, sources={"a": source | {"as_is": True}}, sequence_length=4))
    chosen = build(tmp_path, tokenizer, sources={"a": source | {"as_is": True}}, sequence_length=4, batching="whole")
    assert DataCheck(chosen, None).batches_per_epoch(1) == 1
    write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [5, 6, 7], "labels": [6, 7, -100]}])
    with pytest.raises(UserError, match=r"a.jsonl:1: each of 'labels' must be the token's own id"):
        build(tmp_path, tokenizer, sources={"a": source})


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("a.bin", {}, "cannot tell the format .* tokens"),
        ("a.bin", {"format": "text", "skip_bad_records": True, "document": "line"}, "a binary file, not text"),
        ("a.txt", {"encoding": "latin-1"}, "a binary file, not text"),
        ("a.bin", {"format": "tokens"}, "does not say how wide its ids are"),
        ("a.bin", {"format": "tokens", "dtype": "uint16"}, "`dtype` must be wider"),
        ("a.bin.gz", {"format": "tokens", "dtype": "uint32"}, "not compressed"),
    ],
)
def test_a_file_of_tokens_is_never_misread(tmp_path, tokenizer, reference, name, settings, message):
    flat(expected_ids(reference, TEXTS), "<u4").tofile(tmp_path / name)
    with pytest.raises(UserError, match=message):
        tokenized(tmp_path, tokenizer, path=name, **settings)


def test_a_truncated_shard_is_refused(tmp_path, tokenizer, reference):
    llm_c(tmp_path / "a.bin", expected_ids(reference, TEXTS), 20240520, "<u2")
    (tmp_path / "a.bin").write_bytes((tmp_path / "a.bin").read_bytes()[:-10])
    with pytest.raises(UserError, match="is it truncated"):
        tokenized(tmp_path, tokenizer, path="a.bin", format="tokens")


def test_a_separator_splits_stories(tmp_path, tokenizer, reference):
    stories = [f"{text}\n\nThe end." for text in prose(2000)]  # several blocks
    (tmp_path / "a.txt").write_text(f"\r\n{EOS}\r\n".join(stories) + f"\n{EOS}\n", newline="")
    assert tokenized(tmp_path, tokenizer, path="a.txt", separator=EOS) == expected_ids(reference, stories)
    assert tokenized(tmp_path, tokenizer, path="a.txt") == expected_ids(reference, stories)
    (tmp_path / "b.txt").write_bytes(b"one\n--\n" + b"long\n" * 50_000 + b"--\n\xff\n--\nlast")
    source = {"path": "b.txt", "separator": "--", "max_document_bytes": 100}
    assert tokenized(tmp_path, tokenizer, **source, skip_bad_records=True) == expected_ids(reference, ["one", "last"])
    with pytest.raises(UserError, match=r"b.txt:50004: not valid utf-8"):
        tokenized(tmp_path, tokenizer, **source | {"max_document_bytes": 10**6})


def test_zstd_with_a_long_window(tmp_path, tokenizer, reference):
    lines = (tmp_path / write_jsonl(tmp_path / "plain.jsonl", TEXTS)).read_bytes()
    with zstd.open(tmp_path / "a.jsonl.zst", "wb", options={zstd.CompressionParameter.window_log: 31}) as file:
        file.write(lines)
    with pytest.raises(zstd.ZstdError, match="too much memory"):
        zstd.decompress((tmp_path / "a.jsonl.zst").read_bytes())
    assert tokenized(tmp_path, tokenizer, path="a.jsonl.zst") == expected_ids(reference, TEXTS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "ok"}\n{"text": "cut \\ud83d here"}\n', r"a.jsonl:2: holds half of a surrogate pair, '\\ud83d'"),
        ('[{"text": "a"}, {"text": "b"}]', "a.jsonl:1: it begins with a JSON array"),
        ('\ufeff[\r\n  {"text": "a"}\r\n]', "a.jsonl:1: it begins with a JSON array"),
    ],
)
def test_the_cause_of_broken_json_is_named(tmp_path, tokenizer, content, message):
    (tmp_path / "a.jsonl").write_text(content, newline="")
    with pytest.raises(UserError, match=message):
        tokenized(tmp_path, tokenizer, path="a.jsonl")


@pytest.mark.parametrize("head", ["id,TEXT\n", "id;Text\n", "sep=;\nid;text\n", '\ufeff"sep=|"\r\nid|TEXT\r\n'])
def test_csv_headers_as_spreadsheets_write_them(tmp_path, tokenizer, reference, head):
    delimiter = head.partition("id")[2][0]
    (tmp_path / "a.csv").write_text(f"{head}1{delimiter}the cat\n2{delimiter}a mat\n", newline="")
    assert tokenized(tmp_path, tokenizer, path="a.csv") == expected_ids(reference, ["the cat", "a mat"])


def test_two_columns_that_differ_in_case_alone_are_ambiguous(tmp_path, tokenizer):
    (tmp_path / "a.csv").write_text("Text,TEXT\na,b\n")
    with pytest.raises(UserError, match="names a column twice"):
        tokenized(tmp_path, tokenizer, path="a.csv")


@pytest.mark.slow
def test_a_large_compressed_file_is_shared_among_processes(tmp_path, tokenizer, reference, monkeypatch):
    texts, shared = prose(3000), []
    monkeypatch.setattr(pieces, "SHARED_OUT_BYTES", 1000)
    monkeypatch.setattr(tokenize, "BATCH_BYTES", 20_000)
    monkeypatch.setattr(tokenize, "available_workers", lambda: shared.append(2) or 2)
    lines = [json.dumps({"text": text}) for text in texts]
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("\n".join([*lines[:2500], "{broken", *lines[2500:]]).encode()))
    spec = build(tmp_path, tokenizer, sources={"a": {"path": "a.jsonl.gz", "skip_bad_records": True}})
    assert shared and documents(Corpus(spec.sources["a"])) == expected_ids(reference, texts)
    assert read_summary(spec.sources["a"].entries[0])["bad_records"] == 1
    with pytest.raises(UserError, match=r"a.jsonl.gz:2501: not valid JSON"):
        tokenized(tmp_path, tokenizer, path="a.jsonl.gz")


def test_near_copies_of_training_documents_are_counted(tmp_path, tokenizer):
    training, fresh = (prose(count, seed, longest=200) for count, seed in ((200, 1), (30, 2)))
    fresh = ["".join(f"{ord(character) * place % 9973} " for place, character in enumerate(text)) for text in fresh]
    long = [text for text in training if len(text) > 400]
    edited = [f"Reposted: {text[:200]} [edit] {text[200:]}" for text in long[:7]]
    sources = {"a": training, "b": [*fresh, *edited, *long[7:9], f"{long[9][:60]} {max(fresh, key=len)}"]}
    sources = {name: {"path": write_jsonl(tmp_path / f"{name}.jsonl", texts)} for name, texts in sources.items()}
    checked = DataCheck(build(tmp_path, tokenizer, sources=sources, validation=["b"], sequence_length=16), None)
    row = checked.report(320, 8)["sources"][1]
    assert (row["also_in_training"], row["nearly_in_training"]) == (2, 9)
    assert checked.seen["validation"] == {"b": list(range(30, 39))}


def test_a_shard_that_begins_in_the_middle_of_a_document(tmp_path):
    ids = [[7, 8], *([300, 5, 6, number] for number in range(10, 20))]
    llm_c(tmp_path / "a.bin", ids, 20240801, "<u4")
    for bos, eos in ((300, 301), (None, 300)):
        index = token_files.index_token_file(
            tmp_path / "a.bin", Source(path="a", format="tokens"), Pipeline(backend="", bos=bos, eos=eos), tmp_path
        )
        file = MegatronFile(str(tmp_path / "0"), str(tmp_path / "a.bin"), index["header_bytes"])
        assert file.document_lengths(0, file.documents).tolist() == list(map(len, ids))


def conversations(path, **settings):
    source, counts = Source(path=path.name, messages="m", **settings), Counter()
    [file] = data_files(source, path.parent)
    return list(read_documents(pieces.whole(source, file), source, counts)), +counts


def test_a_table_adds_no_null_to_a_call_and_loses_no_tools(tmp_path):
    calls = [{"name": "write", "arguments": {"path": "a", "content": "x"}}, {"name": "ls", "arguments": {"path": "b"}}]
    rows = [
        {"m": [{"role": "user", "content": "Do"}, {"role": "assistant", "tool_calls": [call]}], "tools": [call]}
        for call in calls
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["M", "Tools"], *(map(json.dumps, row.values()) for row in rows)])
    for name in ("a.parquet", "a.csv"):
        read = [document.content for document in conversations(tmp_path / name)[0]]
        assert [(each.messages[1]["tool_calls"], each.tools) for each in read] == [([call], [call]) for call in calls]


def test_notes_on_a_conversation_change_neither_its_hash_nor_whether_it_is_read(tmp_path):
    plain = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
    noted = [plain[0] | {"weight": 0.0}, plain[1] | {"weight": 1.0, "reasoning": True}]
    write_jsonl(tmp_path / "a.jsonl", [{"m": plain}, {"m": noted, "tools": ["python"]}])
    (first, second), counts = conversations(tmp_path / "a.jsonl")
    released = b'[{"content": "Q", "role": "user"}, {"content": "A", "role": "assistant"}]'
    assert first.hash == second.hash == xxh3_64_intdigest(released) and counts == {"unread_tools": 1}
