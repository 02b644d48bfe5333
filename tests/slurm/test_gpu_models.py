"""A partition with two models of GPU. Only Slurm knows of them: the run asks for one, and trains on the CPU."""

import pytest

from tests.support.faults import started, stepping
from tests.support.lab import wait_until
from training.plan.actions import PREPARATION

pytestmark = pytest.mark.slurm

RUN = {"train.steps": 200, "evaluation.inline": True}
ONE_GPU = {"device": "cpu", "partition": "gpu", "sbatch": {"gres": "gpu:1"}}
SITES = {
    "by type": {"FIRST_NODES": "Gres=gpu:a100:2", "LAST_NODES": "Gres=gpu:h100:2"},
    "by feature": {"FIRST_NODES": "Gres=gpu:2 Features=ib,a100", "LAST_NODES": "Gres=gpu:2 Features=ib,h100"},
}


@pytest.mark.parametrize("site", SITES.values(), ids=SITES)
def test_a_preempted_run_waits_for_the_model_that_it_began_on(cluster, new_lab, faults, undisturbed):
    lab = new_lab(RUN | {"resources": ONE_GPU})
    lab.run(PREPARATION)
    faults.brake()
    call = cluster.snakemake(lab)
    job = started(lab).job
    first = stepping(job)
    assert cluster.nodes_of(first.note("start")["job_id"]) == ["n1"]

    others = cluster.call("sbatch", "--parsable", "-p", "urgent", "-w", "n[1-2]", "--exclusive", "--wrap", "sleep 3000")
    waits = lambda: any("a100" in asked for asked in cluster.jobs("%b %f", "pending"))  # noqa: E731
    wait_until(lambda: waits() and not cluster.jobs(states="running,completing"), "a job that asks for it", pause=0.5)
    assert job.attempts() == [first]

    cluster.call("scancel", others)
    second = stepping(job, after=first)
    assert cluster.nodes_of(second.note("start")["job_id"])[0] in ("n1", "n2")
    faults.release()
    lab.finish(call)
    assert lab.outcome() == undisturbed(200)
