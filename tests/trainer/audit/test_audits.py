"""Audits in real training jobs on this machine. tests/slurm/test_bad_nodes.py has those that leave a node out."""

import pytest

from tests.support import bad_devices
from tests.support.faults import stepping
from tests.support.lab import wait_until
from training.errors import UserError
from training.launch import jobs

pytestmark = pytest.mark.slow

AUDITED = {"audit.every_steps": 5, "checkpoint": {"every_steps": 2, "keep_last": 1}, "evaluation.every_steps": 4}
EXPERTS = {
    "intermediate_size": 32,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "num_key_value_heads": 2,
    "attention_dropout": 0.1,
}
# The engine takes the path of large models, on which FSDP reduces the gradients.
AS_IF_LARGE = "from training.engine import sharding\nsharding.SMALL_ON_CPU = 0\n"


def failure_of(lab):
    with pytest.raises(UserError) as raised:
        lab.run_to_results()
    lab.run(("publish",))
    return str(raised.value)


@pytest.mark.parametrize("ranks", [3, 2])
def test_the_suspect_steps_are_withdrawn_and_the_run_stops(new_lab, bad_device, on_sound_devices, ranks):
    lab = bad_devices.use(new_lab(AUDITED | {"resources.devices_per_node": ranks, "evaluation.inline": True}))
    bad_device({"where": {"RANK": "1"}, "from": 7, "factor": 1.001})
    said = failure_of(lab)
    assert ("rank 1 on" in said and "without that device" in said) if ranks == 3 else "no majority" in said
    [fault] = lab.manifest()["audits"]["faults"]
    assert (fault["step"], fault["rank"], fault["back_to"]) == (10, 1 if ranks == 3 else None, 4)
    assert [row["step"] for row in lab.table("metrics.csv")] == ["1", "2", "3", "4"] and lab.kept()[4]
    assert {row["step"] for row in lab.table("evaluations.csv")} == {"4"}

    bad_device(None)
    lab.run_to_results()
    assert lab.everything() == on_sound_devices(12) and lab.kept() == {12: True}
    assert lab.manifest()["audits"]["passed"] == 3
    assert [each["first_step"] for each in lab.manifest()["allocations"]] == [1, 5]


def test_code_that_is_not_deterministic_is_named_and_loses_no_step(new_lab, bad_device):
    lab = bad_devices.use(new_lab(AUDITED | {"resources.devices_per_node": 2}))
    bad_device({"from": 7, "unsteady": True})
    assert "the code is not deterministic, and no node is blamed" in failure_of(lab)
    [fault] = lab.manifest()["audits"]["faults"]
    assert (fault["node"], fault["back_to"], lab.manifest()["step"]) == (None, None, 8)
    lab.set({"audit": None})
    lab.run_to_results()
    assert lab.manifest()["state"] == "finished"


def test_a_device_is_found_out_when_its_job_ends_between_two_audits(new_lab, bad_device, faults):
    lab = bad_devices.use(new_lab({"audit.every_steps": 500, "train.steps": 999, "resources.devices_per_node": 3}))
    bad_device({"where": {"RANK": "2"}, "from": 0, "factor": 1.001})
    faults.brake()
    job = lab.start_job().job
    stepping(job)
    jobs.stop([job])
    assert "rank 2 on" in job.failure.read_text() and lab.kept() == {}


def test_a_device_that_overflows_is_not_taken_for_a_divergence(new_lab, bad_device):
    lab = bad_devices.use(new_lab({"audit.every_steps": 100, "resources.devices_per_node": 3}))
    bad_device({"where": {"RANK": "0"}, "from": 0, "factor": 1e38})
    assert "rank 0 on" in failure_of(lab) and not lab.stored().diverged


@pytest.mark.parametrize(
    "changes",
    [
        {"model.architecture": "mixtral", **{f"model.settings.{key}": value for key, value in EXPERTS.items()}},
        {"peft": {"dropout": 0.2}, "model.settings.attention_dropout": 0.1, "large": True},
    ],
    ids=["experts", "lora"],
)
def test_no_false_alarm_in_500_audited_steps_on_changing_ranks(new_lab, changes):
    changes = dict(changes)
    is_large = changes.pop("large", False)
    lab = bad_devices.use(new_lab(changes | {"audit.every_steps": 1, "data.validation": [], "data.sources.held": None}))
    with (lab.folder / "device.py").open("a") as file:
        file.write(AS_IF_LARGE * is_large)
    for ranks, steps in ((3, 40), (1, 80), (2, 500)):  # two ranks leave one idle in the last round
        lab.set({"resources.devices_per_node": ranks, "train.steps": steps})
        job = lab.start_job().job
        wait_until(lambda job=job: not jobs.is_alive(job), "the run's end", seconds=900)
    lab.run_to_results()
    assert lab.manifest()["audits"] == {"passed": 500, "faults": []} and lab.attempts() == 3


def test_ranks_that_share_a_sequence_are_audited_together(new_lab, bad_device):
    split = {"train.context_parallel": 2, "train.micro_batch_size": 3, "resources.devices_per_node": 4}
    lab = bad_devices.use(new_lab(AUDITED | split))
    bad_device({"where": {"RANK": "3"}, "from": 7, "unsteady": True})
    assert "an audit at step 10: rank 2 on" in failure_of(lab)


def test_audits_are_on_by_default_only_for_exact_runs_on_several_gpus(new_lab):
    lab = new_lab()
    lab.run(())
    spec = lab.spec()

    def interval(device, ranks, **train):
        resources = spec.settings.resources.model_copy(update={"device": device, "devices_per_node": ranks})
        engine = spec.engine.model_copy(update={"train": spec.engine.train.model_copy(update=train)})
        settings = spec.settings.model_copy(update={"resources": resources})
        return spec.model_copy(update={"settings": settings, "engine": engine}).audit_every_steps

    assert [interval("cuda", 2), interval("cuda", 1), interval("cpu", 2)] == [100, None, None]
    assert interval("cuda", 2, determinism="fast") is None
    lab.set({"audit.every_steps": 10, "train.determinism": "fast"})
    assert "audit.every_steps: needs train.determinism: exact" in lab.samerun("status")
