"""A run that takes what the cluster has free."""

import os
import signal

import pytest

from tests.support.faults import started, stepping
from tests.support.lab import wait_until
from training.errors import UserError
from training.launch.slurm.regrowth import pays
from training.plan.actions import PREPARATION

RUN = {"train.steps": 600, "train.global_batch_size": 8, "evaluation.inline": True}
ELASTIC = {"device": "cpu", "partition": "gpu", "nodes": 4, "min_nodes": 1, "regrow_minutes": 0.05}


@pytest.mark.slurm
def test_it_starts_small_grows_shrinks_and_keeps_its_bits(cluster, new_lab, faults):
    lab = new_lab(RUN | {"resources": ELASTIC})
    lab.run(PREPARATION)
    others = cluster.occupy(3)
    faults.brake()
    call = cluster.snakemake(lab)
    job = started(lab).job
    attempt = stepping(job)
    os.killpg(call.pid, signal.SIGKILL)  # the job needs nobody for this

    cluster.call("scancel", others)
    while attempt.note("start")["ranks"] < 4:  # the nodes come free one by one, and it may look in between
        attempt = stepping(job, after=attempt)
    others = cluster.occupy(2)
    attempt = stepping(job, after=attempt)
    assert attempt.note("start")["ranks"] == 2

    # Three nodes would leave a rank without a micro-batch, so it neither moves to them nor keeps them.
    cluster.call("scontrol", "update", f"nodename={cluster.nodes_of(others)[0]}", "state=drain", "reason=test")
    cluster.call("scancel", others)
    step = attempt.note("progress")["step"]
    wait_until(lambda: attempt.note("progress")["step"] > step + 8 or attempt.fenced, "a look at the free nodes")
    assert not attempt.fenced
    cluster.call("scancel", "--signal=USR2", job.submission["job_id"])
    attempt = stepping(job, after=attempt)
    assert attempt.note("start")["ranks"] == 2 and cluster.jobs("%D", "running") == ["2"]

    faults.release()
    lab.finish(cluster.snakemake(lab))
    alone = new_lab(RUN)
    alone.run_to_results()
    assert lab.outcome() == alone.outcome()
    allocations = lab.manifest()["allocations"]
    assert [each["first_step"] for each in allocations[1:]] == [each["last_step"] + 1 for each in allocations[:-1]]
    story = [
        (each["ranks"], each["reason"]) for each in allocations if (each["ranks"], each["reason"]) != (2, "regrown")
    ]
    assert story == [(1, "regrown"), (4, "preempted"), (2, "time limit"), (2, "finished")]
    assert "Ranks over time" in (lab.results / "report.html").read_text()


def test_sizes_leave_no_rank_idle_and_mistakes_are_named(new_lab):
    def sizes(batch, **resources):
        lab = new_lab({"train.global_batch_size": batch, "resources": ELASTIC | resources})
        lab.run(())
        return lab.spec().settings.busy_sizes()

    assert sizes(8) == [1, 2, 4] and sizes(12) == [1, 2, 3]
    assert sizes(96, nodes=8, min_nodes=2, devices_per_node=4) == [2, 3, 4, 6]
    with pytest.raises(UserError, match=r"resources.min_nodes: on no number of nodes from there to 4 do the 5 micro"):
        sizes(10, min_nodes=2)
    with pytest.raises(UserError, match=r"min_nodes: 5 is above resources.nodes"):
        sizes(8, min_nodes=5)
    with pytest.raises(UserError, match=r"config.yaml.*resources.min_nodes: needs train.determinism: exact"):
        new_lab({"resources": ELASTIC, "train.determinism": "repeatable"}).planner()


def test_a_restart_must_pay():
    assert pays(1, 4, seconds_left=3600, start_up_seconds=300)
    assert not pays(3, 4, seconds_left=2000, start_up_seconds=300)
    assert not pays(4, 4, seconds_left=1e9, start_up_seconds=1) and not pays(4, 2, seconds_left=1e9, start_up_seconds=1)
