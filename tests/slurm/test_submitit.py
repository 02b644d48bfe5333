"""Why samerun does not leave everything to submitit: each guarantee, with submitit alone and with samerun."""

import os
import subprocess

import pytest
import submitit
from submitit.core.utils import FailedJobError

from tests.support.lab import wait_until
from training.launch.slurm import sbatch
from training.launch.slurm.queue import QUEUE
from training.launch.slurm.through_submitit import Script
from training.store.attempts import Job

pytestmark = pytest.mark.slurm


@pytest.fixture
def both(cluster, monkeypatch):
    """Each submits a job that makes a folder of its name. `cluster.wrap` applies to them."""
    monkeypatch.setenv("PATH", str(cluster.wrappers), prepend=os.pathsep)
    monkeypatch.setenv("PATH", os.environ["PATH"] + ":/usr/bin")
    job = Job(cluster.home / "100%j sure")

    def alone():
        executor = submitit.SlurmExecutor(cluster.home / "submitit")
        executor.update_parameters(partition="cpu", use_srun=False)
        return executor.submit(os.mkdir, str(cluster.home / "alone")).job_id

    def ours():
        script = Script([], call=("os:mkdir", str(cluster.home / "ours")))
        return sbatch.submit(job, {"run": "ours"}, {"partition": "cpu", "output": str(cluster.home / "log")}, script)

    monkeypatch.setenv("HOME", str(cluster.home))
    return alone, ours, job


def wrap(cluster, lines):
    cluster.wrap("sbatch", f"real={cluster.folder}/bin/sbatch; {lines}")


def test_a_banner_is_not_taken_for_the_jobs_id_and_the_sites_variables_do_not_win(cluster, both, monkeypatch):
    alone, ours, _ = both
    wrap(cluster, 'echo "Questions about job 99999 go to the help desk"')
    monkeypatch.setenv("SBATCH_PARTITION", "gpu")
    assert (alone(), ours()) == ("99999", "2")
    assert cluster.call("squeue", "-h", "-t", "all", "-S", "i", "-o", "%P").split() == ["gpu", "cpu"]
    wait_until((cluster.home / "ours").exists, "the job")


def test_a_job_that_sbatch_took_without_an_answer_is_found_and_does_its_work(cluster, both):
    alone, ours, job = both
    wrap(cluster, '"$real" "$@" >/dev/null; echo "error: Socket timed out on send/recv operation" >&2; exit 1')
    with pytest.raises(FailedJobError):
        alone()
    with pytest.raises(sbatch.TryLater):
        ours()
    wait_until((cluster.home / "ours").exists, "the job")
    assert QUEUE.standing(job, job.submission).slurm_state in ("RUNNING", "COMPLETING", "COMPLETED")
    assert not (cluster.home / "alone").exists() and not list(cluster.home.glob("submitit/1_submitted.pkl"))
    subprocess.run(["scancel", "1"], check=True)
