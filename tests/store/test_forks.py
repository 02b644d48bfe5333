"""Outside `exact`, other ranks give other bits. They become a fork, and what was there stays."""

import shutil
from itertools import pairwise

import pytest

from training.store.checkpoints import METRICS

pytestmark = pytest.mark.slow

REPEATABLE = {
    "train.determinism": "repeatable",
    "checkpoint": {"every_steps": 4, "keep_last": 1},
    "evaluation": {"samples": 9, "every_steps": 2, "inline": True},
}


@pytest.fixture
def lab(copied_lab):
    return copied_lab("repeatable lab", REPEATABLE, lambda lab: lab.run_to_results())


def test_a_branch_at_a_pruned_step_on_other_ranks_leaves_the_finished_run_alone(lab):
    before, metrics = lab.everything(), lab.table("metrics.csv")
    lab.set({"runs": {"main": {}, "branch": {"from": {"run": "main", "step": 8}}}, "resources.devices_per_node": 3})
    lab.run_to_results()
    assert (lab.everything(), lab.table("metrics.csv"), lab.manifest()["warnings"]) == (before, metrics, [])
    assert lab.outcome("branch")[2][:8] != before[0][2][:8], "three ranks must round differently"
    assert "was trained a second time" in " ".join(lab.manifest("branch")["warnings"])

    branch = lab.everything("branch")
    assert lab.samerun("gc", "--delete") == 0
    shutil.rmtree(lab.results / "runs")
    lab.run_to_results()
    assert (lab.everything(), lab.everything("branch"), lab.attempts()) == (before, branch, 3)


def test_a_change_of_ranks_keeps_the_batches_and_nearly_the_curve(lab, new_lab):
    first = lab.table("metrics.csv")
    lab.set({"train.steps": 20, "resources.devices_per_node": 3})
    lab.run_to_results()
    alone = new_lab(REPEATABLE | {"train.steps": 20})
    alone.run_to_results()
    assert lab.table("metrics.csv")[:12] == first
    assert [(a["ranks"], a["first_step"]) for a in lab.manifest()["allocations"]] == [(1, 1), (3, 13)]
    assert lab.outcome() != alone.outcome()
    for ours, theirs in zip(lab.table("metrics.csv"), alone.table("metrics.csv"), strict=True):
        assert (ours["batch"], ours["tokens_seen"], ours["lr"]) == (
            theirs["batch"],
            theirs["tokens_seen"],
            theirs["lr"],
        )
        assert float(ours["loss"]) == pytest.approx(float(theirs["loss"]), rel=1e-4)


def test_lost_metrics_are_not_filled_with_those_of_other_ranks(lab, capsys):
    before = lab.outcome()
    (lab.stored().chain.own[4].folder / METRICS).unlink()
    shutil.rmtree(lab.results / "runs")
    lab.set({"resources.devices_per_node": 3})
    lab.run_to_results()
    assert [row["step"] for row in lab.table("metrics.csv")][:3] == ["1", "2", "5"]
    assert "metrics of steps 3 to 4 are lost" in (warning := " ".join(lab.manifest()["warnings"]))
    assert "1 rank(s)" in warning
    lab.run_to_results()
    assert "on 3 rank(s), they gave other bits" in capsys.readouterr().err and lab.attempts() == 2

    lab.set({"resources.devices_per_node": 1})
    lab.run_to_results()
    assert lab.outcome() == before


def test_a_checkpoint_is_saved_by_the_clock(new_lab, faults):
    lab = new_lab({"train.steps": 9, "checkpoint": {"every_minutes": 2.5 / 60, "keep_last": 9}})
    faults.brake()
    lab.run_to_results()
    saved = lab.stored().chain.own
    moments = [checkpoint.record.committed for checkpoint in saved.values()][:-1]  # the last is saved in any case
    assert all(lab.kept().values()) and len(moments) >= 2
    assert min(later - earlier for earlier, later in pairwise(moments)) > 2
