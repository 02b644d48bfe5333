"""What happens to training when Snakemake is interrupted, killed, or started twice."""

import json
import os
import signal
import subprocess

import pytest

from tests.support.faults import stepping
from tests.support.lab import is_running, wait_until
from training.launch.jobs import is_alive
from training.plan.actions import PREPARATION

pytestmark = pytest.mark.slow


def in_session(call):
    listed = subprocess.run(["pgrep", "-s", str(call.pid)], capture_output=True, text=True).stdout.split()
    return list(filter(is_running, listed))


def test_training_outlives_a_kill_and_stops_on_ctrl_c(new_lab, faults, capsys):
    lab = new_lab({"train.steps": 200, "evaluation.every_steps": 50, "checkpoint": {"every_steps": 20, "keep_last": 1}})
    lab.run(PREPARATION)
    spec = lab.spec()
    faults.brake()

    call = lab.start_snakemake()
    first = stepping(spec.job)
    assert "another Snakemake" in lab.snakemake(succeeds=False)
    wait_until(lambda: "tokens/s" in call.output(), "live progress")
    os.killpg(call.pid, signal.SIGINT)
    assert "saved and stopped" in lab.finish(call, succeeds=False)
    assert not is_alive(spec.job)
    wait_until(lambda: not in_session(call), "Snakemake's own processes to end", seconds=60)
    assert spec.trajectory.resume_step() == first.note("progress")["step"]

    call = lab.start_snakemake()
    stepping(spec.job, after=first)
    assert len(in_session(call)) > 1
    call.kill()
    call.wait()
    # Of the processes that import torch for the jobs, one stays: the parent of the training job.
    wait_until(lambda: len(in_session(call)) == 1, "the warm processes to end", seconds=60)
    os.killpg(call.pid, signal.SIGKILL)
    capsys.readouterr()
    assert lab.samerun("status", "--json") == 0
    [status] = json.loads(capsys.readouterr().out)
    assert (status["run"], status["state"], status["steps"]) == ("main", "running", 200)
    assert lab.samerun("report") == 0
    assert lab.manifest()["state"] == "running"
    assert len(lab.table("metrics.csv")) >= status["step"]
    assert "have since changed" in lab.snakemake("-n", "--config", "seed=8")
    assert "the earlier checkpoint" in lab.snakemake("-n", "--config", "checkpoint={keep_last: 5}")

    faults.release()
    wait_until(lambda: not is_alive(spec.job), "training to end with no Snakemake")
    assert lab.kept() == {50: False, 100: False, 150: False, 200: True}
    lab.snakemake()
    assert [row["step"] for row in lab.table("evaluations.csv") if row["metric"] == "loss"] == [
        "50",
        "100",
        "150",
        "200",
    ]
    assert list(lab.kept()) == [200]
    assert [allocation["reason"] for allocation in lab.manifest()["allocations"]] == ["stopped", "finished"]
