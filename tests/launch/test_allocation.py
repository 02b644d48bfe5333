"""Races in which a job must neither be lost nor revived. Too brief for a cluster, they get a stand-in."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from training.launch import restarts
from training.launch.slurm import allocation, own_job, sbatch
from training.launch.slurm.own_job import Fate
from training.store.files import write_text

RUNNING, CANCELLED, PREEMPTED = Fate(True), Fate(False), Fate(False, cause="preempted")


class SlurmStandIn:
    def __init__(self):
        self.calls, self.options, self.sbatch_error = [], {}, None

    def call(self, *words, **_):
        self.calls.append(words)
        if words[-1].endswith("order.json"):
            self.options = json.loads(Path(words[-1]).read_text())["options"]
        listed = f"8|{self.options.get('job-name')}\n"
        return subprocess.CompletedProcess(words, int(bool(self.sbatch_error)), listed, self.sbatch_error or "")


@pytest.fixture
def job(new_lab, monkeypatch):
    """Starts Slurm job 7 of a run, or any other, up to where it would call srun."""
    lab, slurm = new_lab({"resources.sbatch": {"begin": "now+8hours"}}), SlurmStandIn()
    lab.run(())
    spec, run_file = lab.spec(), lab.folder / "run.json"
    write_text(run_file, spec.model_dump_json(by_alias=True))
    spec.job.note_submission({"launcher": "slurm", "run": "main", "token": "t", "name": "main.a", "job_id": "7"})
    for module in ("sbatch", "own_job", "queue"):
        monkeypatch.setattr(f"training.launch.slurm.{module}.call", slurm.call)
    monkeypatch.setattr(sbatch, "site", dict)
    monkeypatch.setattr(signal, "signal", lambda *_: lambda *_: slurm.calls.append(("scontrol", "requeue")))
    monkeypatch.setenv("SAMERUN_BATCH_SHELL", str(os.getpid()))

    def start(job_id="7", name="main.a"):
        monkeypatch.setenv("SLURM_JOB_ID", job_id)
        monkeypatch.setenv("SLURM_JOB_NAME", name)
        started = allocation.Allocation(run_file)
        return started._claim() and (started, spec.job.begin_attempt(job_id, 1, 0))

    return start, spec, slurm


def test_preemptions_that_kill_before_the_save_do_not_fail_the_run(job):
    start, spec, _ = job
    for _ in range(8):
        started, attempt = start()
        started._follow_up(attempt, PREEMPTED._replace(is_requeued=True))
    assert restarts.may_start(spec)


def test_a_successor_that_sbatch_took_without_an_answer_goes_on(job):
    start, spec, slurm = job
    slurm.sbatch_error = "Socket timed out on send/recv operation"
    started, attempt = start()
    started._follow_up(attempt, PREEMPTED)
    name = slurm.options["job-name"]
    assert "begin" not in slurm.options
    assert not start("9", "main.other") and start("8", name) and spec.job.submission["job_id"] == "8"


@pytest.mark.parametrize("regrows", [False, True])
def test_a_job_that_is_cancelled_while_it_winds_up_stays_cancelled(job, monkeypatch, regrows):
    start, spec, slurm = job
    started, attempt = start()
    assert not regrows or started._submit_successor()
    successor = spec.job.submission["name"]
    attempt.write_note("ending", reason="warned")
    fates = iter([RUNNING, CANCELLED])
    monkeypatch.setattr(own_job, "fate", lambda **_: next(fates))
    started._go_on(attempt, 0)
    assert not any("requeue" in words for words in slurm.calls) and not start("8", successor)
    assert any(words[0] == "scancel" for words in slurm.calls) == regrows
