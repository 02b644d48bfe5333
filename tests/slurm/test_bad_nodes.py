"""A node that computes wrongly or slowly, on a real cluster. A user's objective plays the part."""

import json

import pytest

from tests.support import bad_devices
from tests.support.faults import started, stepping
from tests.support.lab import wait_until
from training.plan.actions import PREPARATION

pytestmark = pytest.mark.slurm

RUN = {
    "train.steps": 24,
    "audit.every_steps": 5,
    "checkpoint": {"every_steps": 4, "keep_last": 1},
    "evaluation.every_steps": 4,
    "resources": {"device": "cpu", "nodes": 3, "partition": "gpu", "cpu_partition": "cpu"},
}
ON_N2 = {"where": {"SLURMD_NODENAME": "n2"}}


@pytest.mark.parametrize(("first_wrong", "found_at", "back_to"), [(11, 15, 8), (23, 24, 16)], ids=["midway", "last"])
def test_a_faulty_node_is_left_out(cluster, new_lab, bad_device, on_sound_devices, first_wrong, found_at, back_to):
    lab = bad_devices.use(new_lab(RUN | {"evaluation.inline": first_wrong == 23}))
    lab.run(PREPARATION)
    bad_device(ON_N2 | {"from": first_wrong, "factor": 1.001})
    said = lab.finish(cluster.snakemake(lab))
    assert lab.everything() == on_sound_devices(24)
    [fault] = lab.manifest()["audits"]["faults"]
    assert [fault[key] for key in ("step", "node", "rank", "back_to")] == [found_at, "n2", 1, back_to]
    first, second = lab.manifest()["allocations"]
    assert (first["reason"], second["first_step"]) == ("failed audit", back_to + 1)
    assert cluster.nodes_of(second["job_id"]) == ["n1", "n3", "n4"]
    assert "an audit found that rank 1 on n2" in said


def test_without_another_node_it_stops_and_says_so(cluster, new_lab, bad_device):
    cluster.set_partition("Nodes=n[1-3]")
    lab = bad_devices.use(new_lab(RUN | {"evaluation.inline": True}))
    lab.run(PREPARATION)
    bad_device(ON_N2 | {"from": 11, "factor": 1.001})
    for _ in range(2):
        said = lab.finish(cluster.snakemake(lab), succeeds=False)
        assert "node n2 is left out, since it computed wrongly at step 15, and no other node can be had" in said
    assert lab.attempts() == 1 and lab.stored().chain.head.step == 8


def test_a_slow_node_is_named_and_left_out_at_the_next_requeue(cluster, new_lab, bad_device, on_sound_devices):
    lab = bad_devices.use(new_lab({"train.steps": 200, "resources": RUN["resources"], "evaluation.inline": True}))
    lab.run(PREPARATION)
    bad_device(ON_N2 | {"from": 1, "seconds": 0.6})
    call = cluster.snakemake(lab)
    job = started(lab).job
    first = stepping(job)
    wait_until(lambda: first.note("pace").get("slow_nodes"), "the slow node to be named")
    [status] = json.loads(cluster.samerun(lab, "status", "--json"))
    assert "leave out node n2" in status["message"]
    quick, slow, _ = first.note("pace")["ranks"]
    assert slow["compute_seconds"] > 0.6 > quick["compute_seconds"]

    cluster.call("scancel", "--signal=USR2", first.note("start")["job_id"])  # as before a time limit
    lab.finish(call)
    assert cluster.nodes_of(lab.manifest()["allocations"][1]["job_id"]) == ["n1", "n3", "n4"]
    assert [each["node"] for each in lab.manifest()["slow_nodes"]] == ["n2"]
    assert lab.outcome() == on_sound_devices(200)[0]


def test_a_step_is_replayed_as_a_job(cluster, new_lab, undisturbed):
    lab = new_lab({"evaluation.inline": True})
    lab.run_to_results()
    lab.set({"resources": RUN["resources"] | {"nodes": 2}})
    cluster.samerun(lab, "export", "--step", "7", "--profile", "slurm", "-o", "seven")
    assert cluster.jobs("%D") == ["2"]
    assert (lab.folder / "seven/model.safetensors").read_bytes() == undisturbed(7)[1]
