"""Retention, pins and gc on a store that two experiments share."""

import pytest

from tests.support.faults import stepping
from tests.support.lab import kept
from training.launch.jobs import is_alive

pytestmark = pytest.mark.slow


def test_only_what_nobody_needs_goes(new_lab, faults, tmp_path, capsys):
    checkpoint = {"every_steps": 2, "keep_last": 2, "keep_best": 2, "keep_every_steps": 9}
    shared = {"store": str(tmp_path / "store")}
    lab = new_lab(shared | {"train.steps": 20, "checkpoint": checkpoint, "evaluation.every_steps": 1})
    lab.set({"optimizer.lr": 0.7, "export": {"which": "best"}})  # so high that the loss does not just fall
    lab.run_to_results()
    first = lab.spec()
    losses = {int(row["step"]): float(row["value"]) for row in lab.table("evaluations.csv") if row["metric"] == "loss"}
    best = sorted(losses, key=losses.get)[:2]
    assert kept(first) == dict.fromkeys(best, False) | {9: True, 18: True, 20: True}
    assert lab.manifest()["exported_step"] == best[0]
    assert "kept are" in lab.samerun("pin", "--step", "21")
    assert lab.samerun("pin", "--step", "9") == 0

    other = new_lab(shared | {"seed": 8, "train.steps": 100})
    faults.brake()
    live = other.start_job()
    stepping(live.job)
    other.set({"seed": 9})  # now only its job speaks for that run
    other.run(())
    lab.set({"optimizer.lr": 0.01})
    lab.run(())

    capsys.readouterr()
    before = kept(first)
    assert lab.samerun("gc") == 0
    assert "gc --delete" in capsys.readouterr().out
    assert kept(first) == before
    assert lab.samerun("gc", "--delete") == 0
    assert kept(first) == {9: True}
    assert is_alive(live.job)
    assert other.samerun("stop", "--outdated") == 0
    assert live.trajectory.resume_step() > 0
    assert "tokenize" not in {action.stage for action in other.stale()}
    assert lab.samerun("gc", "--delete") == 0
    assert not live.trajectory.lineage.exists()
