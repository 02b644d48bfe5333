import random
from collections import Counter
from itertools import chain

import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

from tests.data.support import NumberedBatches, build, documents, expected_ids, prose, write_jsonl, write_megatron
from training.data.batches import megatron
from training.data.batches.corpus import Corpus
from training.data.batches.mixture import Mixture
from training.data.batches.order import permute
from training.evaluation.scores.sets import evaluation_sets

TEXTS = prose(120)


@pytest.fixture
def make(tmp_path, tokenizer):
    def make(texts=TEXTS, **settings):
        source = {"path": write_jsonl(tmp_path / "a.jsonl", texts)}
        return build(tmp_path, tokenizer, **{"sources": {"a": source}, "sequence_length": 16, **settings})

    return make


def windows(stream, length=16):
    return [stream[start : start + length + 1] for start in range(0, len(stream) - length, length)]


def rows_of(batch):
    """The tokens of each row of an unsupervised batch."""
    pairs = zip(batch.input_ids.tolist(), batch.targets.tolist(), strict=True)
    return [[inputs[0], *(target for target in targets if target != -100)] for inputs, targets in pairs]


def run(batches, count):
    return [row for number in range(count) for row in rows_of(batches.micro_batch(number, 0, batches.size))]


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000, 4097])
def test_permutation_is_one(size):
    assert sorted(permute(np.arange(size), size, "key")) == list(range(size))


def test_permutation_is_even_and_pinned():
    firsts = Counter(int(permute(np.arange(1), 5, str(key))[0]) for key in range(500))
    assert all(70 < firsts[value] < 130 for value in range(5))
    assert abs(np.corrcoef(np.arange(5000), permute(np.arange(5000), 5000, "key"))[0, 1]) < 0.05
    # Stored runs go on in this order, whatever the version of numpy.
    assert permute(np.array([0, 1, 10**11]), 4 * 10**11, "key").tolist() == [173060739106, 88713044704, 275674626515]


@pytest.mark.parametrize("seed", range(10))
def test_mixture_equals_a_running_tally_at_any_start(seed):
    rng = random.Random(seed)
    weights = {name: rng.randint(1, 40) for name in "abcde"[: rng.randint(1, 5)]}
    taken, expected, mixture = dict.fromkeys(weights, 0), [], Mixture(weights)
    for count in range(2 * sum(weights.values())):
        assert mixture.taken(count) == taken
        name = min(weights, key=lambda name: (2 * taken[name] + 1) / weights[name])
        expected.append((name, taken[name]))
        taken[name] += 1
    assert mixture.draws(1, len(expected) - 1) == expected[1:]
    assert taken == {name: 2 * weight for name, weight in weights.items()}
    assert Mixture({"a": 0.7, "b": 0.3}).taken(10**12) == {"a": 7 * 10**11, "b": 3 * 10**11}


def test_each_epoch_is_every_window_once_in_a_new_order(make, reference):
    expected = windows(list(chain(*expected_ids(reference, TEXTS))))
    batches, size = NumberedBatches(make(piece_bytes=2000)), len(expected)
    rows = run(batches, size // 2 + 1)
    assert sorted(rows[:size]) == sorted(rows[size : 2 * size]) == sorted(expected)
    assert expected != rows[:size] != rows[size : 2 * size]
    assert (batches.batches_per_epoch, batches.counts(0)) == (size // 4, (64, 64))
    batch = batches.micro_batch(5, 1, 2)
    assert (batch.input_ids.tolist(), batch.position_ids) == ([row[:-1] for row in rows[21:23]], None)


def test_order_depends_on_the_seed_alone(make):
    rows = run(NumberedBatches(make()), 12)
    assert run(NumberedBatches(make(piece_bytes=999, mixture=["a"], validation=["a"])), 12) == rows
    assert run(NumberedBatches(make(batch_size=6)), 8) == rows
    assert run(NumberedBatches(make(seed=2)), 12) != rows


def test_a_later_stage_goes_on_where_each_source_stopped(tmp_path, tokenizer):
    write_megatron(tmp_path / "low", [[range(1000)]])
    write_megatron(tmp_path / "high", [[range(1000, 2000)]])

    def batches(mixture, start=None):
        return NumberedBatches(build(tmp_path, tokenizer, sequence_length=4, mixture=mixture), start)

    first = batches("3 low 1 high")
    assert first.positions(5) == {"low": 15, "high": 5}
    second = batches("high", first.positions(5))
    assert [row for row in run(first, 5) if row[0] >= 1000] + run(second, 1) == run(batches("high"), 3)[:9]
    assert second.positions(1) == {"low": 15, "high": 9}
    assert run(batches("1 high 3 low"), 5) == run(first, 5)


@pytest.mark.parametrize("holdout", [0.05, 0.5])
@pytest.mark.parametrize("piece_bytes", [500, 10**6])
def test_holdout_goes_by_hash(make, reference, holdout, piece_bytes):
    held = [text for text in TEXTS if xxh3_64_intdigest(text.encode()) < holdout * 2**64]
    texts = TEXTS + held[:1] * 150  # Copies skew the hashes, and must all land on one side.
    held, kept = ([text for text in texts if (text in held) == side] for side in (True, False))
    spec = make(texts, holdout=holdout, piece_bytes=piece_bytes * 4, batch_size=1)
    expected = windows(list(chain(*expected_ids(reference, kept))))
    assert sorted(run(NumberedBatches(spec), len(expected))) == sorted(expected)
    [validation] = evaluation_sets(spec, "validation", None).values()
    assert documents(validation.corpus) == expected_ids(reference, held)
    assert rows_of(validation.micro_batch(0, 10**6)) == windows(list(chain(*expected_ids(reference, held))))
    assert evaluation_sets(spec, "test", None) == {}


def test_evaluation_takes_the_first_samples(make, reference):
    ids = expected_ids(reference, TEXTS)
    chosen = evaluation_sets(make(mixture=["a"], test=["a"], piece_bytes=900), "test", 7)["a"]
    assert len(chosen) == 7
    assert rows_of(chosen.micro_batch(4, 4)) == windows(list(chain(*ids)))[4:7]
    used = next(count for count in range(len(ids)) if sum(map(len, ids[:count])) > 7 * 16)
    assert chosen.bytes_per_token == len("".join(TEXTS[:used]).encode()) / sum(map(len, ids[:used]))


def test_positions_restart_after_each_eos(make, reference):
    spec = make(prose(200, longest=4), isolate_documents=True, holdout=0.3, piece_bytes=900, batch_size=32)
    batch = NumberedBatches(spec).micro_batch(1, 0, 32)
    for inputs, positions in zip(batch.input_ids, batch.position_ids, strict=True):
        expected = [0]
        for token in inputs[:-1]:
            expected.append(0 if token == reference.eos_token_id else expected[-1] + 1)
        assert positions.tolist() == expected


def test_padding_groups_similar_lengths_and_cuts_long_documents(make, reference):
    texts = prose(203, longest=60)
    expected = [ids[:65] for ids in expected_ids(reference, texts)]
    batches = NumberedBatches(make(texts, batching="padding", sequence_length=64))
    rows = run(batches, 102)
    assert sorted(rows[:200] + [row for row in expected if row not in rows[:200]]) == sorted(expected)
    assert set(Counter(map(tuple, rows)).values()) == {2, 3}
    widths = [batches.micro_batch(number, 0, 4).input_ids.shape[1] for number in range(48)]
    assert sum(batches.counts(number)[1] for number in range(48)) > 0.94 * 4 * sum(widths)
    assert sorted(widths[:16]) != widths[:16] != sorted(widths[:16], reverse=True)
    assert batches.micro_batch(3, 3, 1).input_ids.shape == (1, len(rows[15]) - 1)


@pytest.mark.parametrize("batching", ["packing", "padding"])
def test_counts_equal_the_targets_however_the_batch_is_split(tmp_path, tokenizer, batching):
    records = [{"q": q, "a": a} for q, a in zip(prose(30), prose(30, seed=1), strict=True)]
    qa = {"path": write_jsonl(tmp_path / "qa.jsonl", records), "prompt": "{q}", "completion": " {a}"}
    sources = {"qa": qa, "web": {"path": write_jsonl(tmp_path / "web.jsonl", TEXTS)}}
    batches = NumberedBatches(build(tmp_path, tokenizer, sources=sources, batching=batching, sequence_length=48))
    for number in range(20):
        whole = batches.micro_batch(number, 0, 4).targets
        parts = np.concatenate([batches.micro_batch(number, row, 1).targets[0] for row in range(4)])
        assert whole[whole != -100].tolist() == parts[parts != -100].tolist()
        assert batches.counts(number) == ((whole != -100).sum(), len(parts))


@pytest.mark.parametrize(("dtype", "code"), [("u1", 1), ("<i4", 4), ("<i8", 5), ("<u2", 8)])
def test_megatron_documents_of_several_sequences(tmp_path, tokenizer, monkeypatch, dtype, code):
    monkeypatch.setattr(megatron, "SEARCH_BLOCK", 2)
    write_megatron(tmp_path / "m", [[[1, 2], [3]], [[4, 5]], [], [[6], [7, 8]], [[9, 10, 11, 12, 13]]], dtype, code)
    spec = build(tmp_path, tokenizer, mixture="m", holdout=0.2, sequence_length=7, isolate_documents=True)
    assert documents(Corpus(spec.sources["m"])) == [[1, 2, 3], [4, 5], [], [6, 7, 8], [9, 10, 11, 12, 13]]
    batch = NumberedBatches(spec).micro_batch(0, 0, 1)
    assert (rows_of(batch), batch.position_ids.tolist()) == ([[1, 2, 3, 4, 5, 6, 7, 8]], [[0, 1, 2, 0, 1, 0, 1]])
    [validation] = evaluation_sets(spec, "validation", None).values()
    assert (documents(validation.corpus), validation.bytes_per_token) == ([[9, 10, 11, 12, 13]], None)
