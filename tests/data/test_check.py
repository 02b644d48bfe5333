import json

import numpy as np
import pytest

from benchmarks.data import write_sparse_megatron
from tests.data.support import NumberedBatches, build, expected_ids, prose, write_jsonl, write_megatron
from training.errors import UserError
from training.trainer.preflight.data import DataCheck


def check(spec, rows=320):
    checked, size = DataCheck(spec, evaluation_samples=5), spec.global_batch_size
    per_epoch = checked.batches_per_epoch(size)
    return checked.report(rows, samples=2 * per_epoch * size) | {"batches_per_epoch": per_epoch}


def test_report(tmp_path, tokenizer, reference):
    texts, others = prose(40), prose(6, seed=1)
    sources = {
        "web": {"path": write_jsonl(tmp_path / "web.jsonl", [*texts, "", {"no": "text"}]), "skip_bad_records": True},
        "dev": {"path": write_jsonl(tmp_path / "dev.jsonl", others + texts[:3])},
    }
    spec = build(tmp_path, tokenizer, sources=sources, validation=["dev"], batching="padding", sequence_length=20)
    report, lengths = json.loads(json.dumps(check(spec))), [len(ids) for ids in expected_ids(reference, texts)]
    assert report["batches_per_epoch"] == 10
    assert report["sources"][0] == {
        "source": "web",
        "role": "train",
        "documents": 40,
        "tokens": sum(lengths),
        "share": 1,
        "tokens_taken": sum(NumberedBatches(spec).counts(batch)[1] for batch in range(20)),
        "epochs": 2,
        "empty_documents": 1,
        "bad_records": 1,
        "truncated": sum(length > 21 for length in lengths),
        "too_long": 0,
        "also_in_training": None,
        "nearly_in_training": None,
    }
    assert report["sources"][1].items() >= {"role": "validation", "documents": 9, "also_in_training": 3}.items()
    assert report["token_bytes"] > 2 * sum(lengths)
    assert report["sources"][1]["set_aside"] == 3 and not any("of dev" in warning for warning in report["warnings"])


def test_a_repeated_prefix_and_validation_on_it_are_warnings(tmp_path, tokenizer):
    write_megatron(tmp_path / "m", [[range(50)], [range(5)]])
    spec = build(tmp_path, tokenizer, mixture="1 m 1 m", validation="m", sequence_length=8, batching="padding")
    report = check(spec)
    assert "lists m twice" in report["warnings"][0]
    assert any("2 of the 2 validation documents" in warning for warning in report["warnings"])
    assert (report["sources"][0]["truncated"], report["token_bytes"]) == (1, 0)


@pytest.mark.parametrize("token", [320, -1])
def test_an_id_outside_the_embedding(tmp_path, tokenizer, token):
    write_megatron(tmp_path / "m", [[[319] * 70_000 + [token, 3]]])
    with pytest.raises(UserError, match=rf"data.sources.m: token id {token} \(token 70000 of .*m.bin\)"):
        check(build(tmp_path, tokenizer, mixture="m"))


def test_a_corpus_of_400_billion_tokens_is_never_read_whole(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr("training.trainer.preflight.data.SCANNED_TOKENS", 10**6)
    write_megatron(tmp_path / "m", [[range(9)]])
    spec = build(tmp_path, tokenizer, mixture="m", sequence_length=2048, batch_size=256)
    write_sparse_megatron(tmp_path / "m", 400, 10**9)
    assert check(spec)["sources"][0]["tokens"] == 400 * 10**9
    assert np.shape(NumberedBatches(spec).micro_batch(699_999, 16, 16).input_ids) == (16, 2048)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda index: b"TNTIDX\0\0" + index[8:], "legacy TNTIDX"),
        (lambda index: b"text", "not a Megatron index"),
        (lambda index: index[:17] + b"\6" + index[18:], "not an integer type"),
        (lambda index: index[:17] + b"\5" + index[18:], "has 1,200 bytes, but its index describes 2,400"),
        (lambda index: index[:-3], "truncated"),
    ],
)
def test_unsound_megatron_files(tmp_path, tokenizer, damage, message):
    write_megatron(tmp_path / "m", [[range(300)]])
    (tmp_path / "m.idx").write_bytes(damage((tmp_path / "m.idx").read_bytes()))
    with pytest.raises(UserError, match=message):
        check(build(tmp_path, tokenizer, mixture="m"))


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ({}, {"sequence_length": 10**4}, "data.sources.a: 1 documents .* too few for one sample"),
        ({}, {"holdout": 1e-6}, "data.holdout: of the 1 documents of a.*data.sources.a.document"),
        ({"prompt": "{text}", "completion": "{text}"}, {"batching": "padding"}, "1 of the 1 examples of a are longer"),
    ],
)
def test_data_that_gives_nothing_to_learn(tmp_path, tokenizer, source, settings, message):
    source = {"path": write_jsonl(tmp_path / "a.jsonl", [" ".join(prose(9))]), **source}
    with pytest.raises(UserError, match=message):
        check(build(tmp_path, tokenizer, sources={"a": source}, **{"sequence_length": 8, **settings}))
