"""Real trainer processes under signals, kills and damage end with the bits of an undisturbed run."""

import os
import shutil
import signal
import subprocess

import pytest

from tests.support.faults import stepping
from tests.support.lab import Lab, is_running, wait_until
from training.errors import UserError
from training.launch.jobs import is_alive

pytestmark = pytest.mark.slow

SETTINGS = {
    "model": {"architecture": "gpt2", "settings": {"n_embd": 18, "n_layer": 1, "n_head": 2, "resid_pdrop": 0.1}},
    "train.steps": 60,
    "checkpoint": {"every_steps": 5, "keep_last": 2},
}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("undisturbed"), SETTINGS)
    lab.run_to_results()
    assert sum(float(row["grad_norm"]) > 0.5 for row in lab.table("metrics.csv")) > 30, "clipping must be active"
    return lab


def pids(attempt):
    return attempt.note("processes")["pids"]


def test_a_model_that_is_resharded_as_on_gpus_resumes_with_the_same_bits(new_lab, faults, undisturbed, edit_source):
    """A model as small as the tests' stays gathered on CPUs, unless the code is told otherwise."""
    edit_source("training/engine/sharding.py", "SMALL_ON_CPU = 50_000_000", "SMALL_ON_CPU = 0")
    lab = new_lab(SETTINGS | {"resources.devices_per_node": 3})
    faults.set_trap("os.rename", r"-> .*/steps[^/]*/0+15-[\w-]+$", signal.SIGKILL)
    lab.run_to_results()
    assert [allocation["reason"] for allocation in lab.manifest()["allocations"]] == ["killed", "finished"]
    assert lab.outcome() == undisturbed.outcome()


def test_two_then_three_then_one_rank(new_lab, faults, undisturbed, capsys):
    lab = new_lab(SETTINGS | {"resources.devices_per_node": 2, "resources.hang_minutes": 0.2})
    faults.brake()
    job = lab.start_job().job
    attempt = stepping(job)
    os.kill(pids(attempt)[1], signal.SIGUSR2)
    attempt = stepping(job, after=attempt)
    os.kill(pids(attempt)[0], signal.SIGSTOP)
    attempt = stepping(job, after=attempt)
    assert lab.samerun("stop") == 0

    lab.set({"resources.devices_per_node": 3})
    lab.start_job()
    stepping(job, after=attempt)
    assert lab.samerun("stop", "main") == 0

    faults.release()
    lab.set({"resources.devices_per_node": 1})
    lab.run_to_results()
    assert lab.outcome() == undisturbed.outcome()
    allocations = lab.manifest()["allocations"]
    assert [(a["ranks"], a["reason"]) for a in allocations] == [
        (2, "preempted"),
        (2, "hang"),
        (2, "stopped"),
        (3, "stopped"),
        (1, "finished"),
    ]
    assert allocations[1]["first_step"] == allocations[0]["last_step"] + 1
    assert not any(is_running(pid) for attempt in job.attempts() for pid in pids(attempt))

    capsys.readouterr()
    assert lab.samerun("verify", "--ranks", "2") == 0
    assert "steps 56 to 60 on 2 rank(s) give the same bits" in capsys.readouterr().out


def test_a_signal_or_kill_at_any_point(new_lab, faults, undisturbed):
    lab = new_lab(SETTINGS | {"evaluation": {"samples": 9, "every_steps": 5, "inline": True}})
    lab.set({"resources.max_restarts": 10})
    traps = [
        ("open", r"backends-cpu\.json", signal.SIGTERM),  # during start-up
        ("open", r"weights/__0_0\.distcp", signal.SIGUSR2),
        ("open", r"weights/\.metadata", signal.SIGKILL),
        ("open", r"optimizer/__0_0\.distcp", signal.SIGKILL),
        ("os.rename", r"-> .*/steps-\w+/[\w-]+$", signal.SIGKILL),
        ("os.rename", r"/steps-.*/weights ->", signal.SIGKILL),  # in the middle of retention
    ]
    faults.set_trap(*traps[0])
    faults.brake()
    spec = lab.start_job()
    for number, trap in enumerate(traps[1:], 2):
        faults.wait_for_trap()
        wait_until(lambda: len(spec.job.attempts()) == number, "a restart")  # noqa: B023
        committed = spec.trajectory.resume_step()
        faults.set_trap(*trap)
        if number == 3:
            faults.release()
    faults.wait_for_trap()
    assert spec.trajectory.resume_step() >= committed
    lab.run_to_results()
    assert lab.outcome() == undisturbed.outcome()
    reasons = [allocation["reason"] for allocation in lab.manifest()["allocations"]]
    assert reasons == ["preempted", "preempted", "killed", "killed", "killed", "killed", "finished"]
    inline = {int(row["step"]): float(row["value"]) for row in lab.table("evaluations.csv") if row["metric"] == "loss"}
    assert list(inline) == list(range(5, 61, 5))
    assert inline[60] == pytest.approx(float(undisturbed.table("evaluations.csv")[0]["value"]), abs=1e-5)


def test_an_inline_evaluation_yields_to_a_signal_and_is_made_up_for(new_lab, faults):
    lab = new_lab({"evaluation": {"micro_batch_size": 1, "inline": True}, "train.steps": 2})
    spec = lab.spec() if lab.run(()) else None
    faults.set_trap("open", spec.data.sources["held"].entries[0].rpartition("tokens/")[2], signal.SIGTERM)
    assert "evaluate" not in {action.stage for action in lab.run_to_results().actions}
    steps = [(a["first_step"], a["last_step"], a["reason"]) for a in lab.manifest()["allocations"]]
    assert steps == [(1, 2, "preempted"), (3, 2, "finished")]
    assert {row["step"] for row in lab.table("evaluations.csv")} == {"2"}


def test_damaged_checkpoints_give_way_to_the_one_before(new_lab, undisturbed, capsys):
    lab = new_lab(SETTINGS | {"train.steps": 20, "checkpoint.keep_last": 3})
    lab.run_to_results()
    saved = lab.stored().chain.own
    flipped = saved[20].folder / "optimizer" / "__0_0.distcp"
    content = bytearray(flipped.read_bytes())
    content[len(content) // 2] ^= 1
    flipped.write_bytes(content)
    os.truncate(saved[15].folder / "weights" / "__0_0.distcp", 100)
    assert lab.samerun("verify") == 1

    lab.set({"train.steps": 60})
    lab.run_to_results()
    assert lab.outcome() == undisturbed.outcome()
    assert lab.manifest()["allocations"][-1]["first_step"] == 11
    assert [warning.split(" is ")[0] for warning in lab.manifest()["warnings"] if "damaged" in warning] == [
        "the checkpoint of step 20",
        "the checkpoint of step 15",
    ]
    assert "step 20 is damaged" in capsys.readouterr().err


def test_a_full_disk_stops_the_run_and_loses_nothing(new_lab, faults, undisturbed, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    try:
        lab = new_lab(SETTINGS | {"store": str(disk / "store")})
        faults.brake()
        spec = lab.start_job()
        saved = wait_until(spec.trajectory.resume_step, "a checkpoint")
        (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - 100_000))
        faults.release()
        wait_until(lambda: not is_alive(spec.job), "the job to give up")
        assert "disk full" in spec.job.failure.read_text()
        assert spec.trajectory.resume_step() == saved
        (disk / "ballast").unlink()
        lab.run_to_results()
        assert lab.outcome() == undisturbed.outcome()
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


FAILING_OPTIMIZER = """
import torch

class Buggy(torch.optim.SGD):
    def step(self):
        raise ZeroDivisionError("a bug")

class Greedy(torch.optim.SGD):
    def step(self):
        torch.empty(1 << 60, dtype=torch.uint8)
"""


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Buggy", r"2 attempt\(s\) without progress.*ZeroDivisionError: a bug.*rank-0.log"),
        ("Greedy", r"1 attempt\(s\) without progress.*out of memory.*train.micro_batch_size"),
    ],
)
def test_a_repeatable_failure_is_given_up(new_lab, name, message):
    lab = new_lab({"optimizer": {"name": f"opt.py:{name}"}, "resources.max_restarts": 1})
    (lab.folder / "opt.py").write_text(FAILING_OPTIMIZER)
    with pytest.raises(UserError, match=message):
        lab.run()


def test_muon_has_one_hash_on_two_three_and_one_rank_through_kills(new_lab, faults):
    settings = {"optimizer.name": "muon", "checkpoint": {"every_steps": 2}, "evaluation.inline": True}
    lab, alone = new_lab(settings), new_lab(settings)
    alone.run_to_results()
    for ranks, steps in ((2, 6), (3, 12)):
        faults.set_trap("os.rename", rf"-> .*/steps-\w+/0+{steps - 2}-[\w-]+$", signal.SIGKILL)
        lab.set({"resources.devices_per_node": ranks, "train.steps": steps})
        lab.run_to_results()
    assert [allocation["ranks"] for allocation in lab.manifest()["allocations"]] == [2, 2, 3, 3]
    assert lab.outcome() == alone.outcome()
