"""Fingerprints and tasks, without training."""

import contextlib
import gzip
import sys

import pytest

from tests.support.lab import write_documents
from training.errors import UserError
from training.launch.actions import FrozenAction


def planned(new_lab, changes=None):
    lab = new_lab(changes)
    lab.run(())
    return lab


def test_fingerprints_stay_as_they_are(new_lab):
    """If this fails, stored runs would be trained again. Give a new setting a legacy value instead."""
    spec = planned(new_lab).spec()
    assert (spec.trajectory.lineage.parent.name, spec.trajectory.key) == (
        "50e0fc3ff8c2f03547ee",
        "000000012-42cb2b632f7b",
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "same"),
    [
        ({"resources.devices_per_node": 3, "name": "other", "data.piece_bytes": 1000}, True),
        ({"data.validation": [], "data.test": ["held"], "evaluation.samples": 2}, True),
        ({"schedule": {"name": "cosine", "warmup_steps": 2, "min_lr": 0.01}}, True),
        ({"train.steps": None, "train.tokens": 12 * 6 * 16}, True),
        ({"data.skip_steps": [13]}, True),
        ({"data.skip_steps": [12]}, False),
        ({"train.micro_batch_size": 3}, False),
        ({"train.cpu_threads": 2}, False),
        ({"seed": 8}, False),
        ({"data.holdout": 0.1}, False),
        ({"optimizer.weight_decay": 0}, False),
        ({"schedule.warmup_steps": 3}, False),
    ],
)
def test_what_identifies_a_run(new_lab, changes, same):
    lab = planned(new_lab)
    before = lab.spec().trajectory.ref_file
    lab.set(changes)
    assert (lab.spec().trajectory.ref_file == before) == same


def test_a_long_run_is_waited_for_in_groups_that_cover_each_evaluation(new_lab):
    tasks = planned(new_lab, {"train.steps": 800_000, "evaluation.every_steps": 500}).stale()
    assert sum(action.stage == "train" for action in tasks) == 200
    steps = [step for action in tasks if action.stage == "evaluate" for step in action.arguments["steps"]]
    assert steps == list(range(500, 800_001, 500))


def test_ranks_without_work_are_refused(new_lab):
    with pytest.raises(UserError, match="4 ranks, but a step has only 3 micro-batches"):
        planned(new_lab, {"resources.devices_per_node": 4})


@pytest.mark.slow
def test_the_same_documents_saved_otherwise_train_to_the_same_weights(new_lab):
    clean, messy = new_lab(), new_lab({"data.sources.text.path": "TRAIN.JSONL.GZ"})
    text = "\ufeff" + (clean.folder / "train.jsonl").read_text().strip().replace("\n", "\r\n\r\n")
    (messy.folder / "TRAIN.JSONL.GZ").write_bytes(gzip.compress(text.encode()))
    clean.run_to_results()
    messy.run_to_results()
    assert messy.outcome() == clean.outcome()


def test_data_edited_after_hashing_is_not_stored_under_the_old_hash(new_lab):
    lab = new_lab()
    lab.run(("train_tokenizer",))
    with contextlib.chdir(lab.folder):
        planner = lab.planner()
        planner.freeze(plan := planner.plan(), sys.executable)
        write_documents(lab.folder / "held.jsonl", 5, seed=9)
        action = next(action for action in plan.actions if action.label == "tokenize held")
        with pytest.raises(UserError, match=r"held\.jsonl changed after it was hashed"):
            FrozenAction.read(planner.frozen(action).file).carry_out()
    assert not list(lab.store.glob("tokens/*/*"))


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"data.sequence_length": 32}, {"data.holdout": 0.1}, {"data.batching": "padding"}])
def test_a_source_cannot_go_on_if_it_is_cut_into_other_samples(new_lab, change):
    later = {"from": {"run": "main", "step": 8}} | change
    with pytest.raises(UserError, match=f"run later: from: .* source text .* another {next(iter(change))}"):
        planned(new_lab, {"runs": {"main": {}, "later": later}})
    anew = {"data.sources.again": {"path": "train.jsonl"}, "data.mixture": ["again"]}
    assert planned(new_lab, {"runs": {"main": {}, "later": later | anew}}).spec("later").takes_over


def test_a_file_that_is_renamed_to_another_format_is_other_data(new_lab):
    lab = new_lab({"data.sources.text.path": "corpus/*", "data.sources.held.path": "held.*"})
    (lab.folder / "corpus").mkdir()
    file = (lab.folder / "train.jsonl").rename(lab.folder / "corpus" / "a.jsonl")

    def identities():
        lab.run(())
        return lab.spec().trajectory.lineage, lab.spec().evaluation_keys["validation"]

    first = identities()
    file = file.rename(file.with_name("b.ndjson"))
    assert identities() == first
    file = file.rename(file.with_name("b.txt"))
    assert identities()[0] != first[0]
    file.rename(file.with_name("a.jsonl"))
    assert identities() == first
    (lab.folder / "held.jsonl").rename(lab.folder / "held.txt")
    assert [now == before for now, before in zip(identities(), first, strict=True)] == [True, False]


def test_a_length_of_1e12_is_planned_or_refused_by_key(new_lab):
    lab = planned(new_lab, {"train.steps": 1e12, "checkpoint": {"every_steps": 10**9}})
    assert [action.arguments["step"] for action in lab.stale() if action.stage == "train"] == [10**12]
    for key in ("checkpoint.every_steps", "checkpoint.keep_every_steps", "evaluation.every_steps"):
        with pytest.raises(UserError, match=f"{key}: every 50 of 1,000,000,000,000 steps is more than 1,000,000 times"):
            planned(new_lab, {"train.steps": 1e12, key: 50})
