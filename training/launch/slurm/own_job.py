"""A Slurm job as it sees itself, and what it can do about itself."""

import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from training.launch.slurm import containers
from training.launch.slurm.commands import call, complaint, insist, rows
from training.launch.slurm.training_job import SHELL_VARIABLE
from training.settings.resources import Container, Resources


class Fate(NamedTuple):
    is_running: bool
    """False once Slurm has begun to end the job."""
    is_requeued: bool = False
    cause: str | None = None
    """Why Slurm ends it, unless that is a cancellation or looks like one."""


def job_id() -> str:
    return os.environ["SLURM_JOB_ID"]


def fate(*, got_term: bool) -> Fate:
    """If Slurm is silent, the signal tells: the batch script gets TERM only when the job is being ended."""
    fields = "--Format=State:30|,PreemptTime:30|,RestartCnt:10|,Reason:60"
    answer = insist("squeue", "--all", "--states=all", f"--jobs={job_id()}", "--noheader", fields)
    for state, preempted, restarts, reason in rows(answer, 4):
        cause = None
        if preempted not in ("N/A", "None"):
            cause = "preempted"
        elif state != "RUNNING":
            cause = "time limit" if reason == "TimeLimit" else "node failure" if _has_lost_a_node() else None
        return Fate(state == "RUNNING", int(restarts) > int(os.environ.get("SLURM_RESTART_COUNT", 0)), cause)
    return Fate(is_running=not got_term)


def _has_lost_a_node() -> bool:
    answer = call("sinfo", "--all", f"--nodes={os.environ['SLURM_JOB_NODELIST']}", "--noheader", "--format=%T")
    return any(state.startswith("down") for state in answer.stdout.split())


def try_out_requeue() -> str | None:
    """Returns why it is refused. If it is not, the job ends for good."""
    answer = call("scontrol", "requeuehold", job_id())
    if answer.returncode:
        return complaint(answer)
    call("scancel", job_id())
    return None


def warn_ranks() -> None:
    """The signal takes the same way as the one before a time limit."""
    insist("scancel", "--signal=USR2", job_id())


def forbid_requeue() -> None:
    """Since 24.05, Slurm requeues a job that ends in its grace time, however it ends."""
    call("scontrol", "update", f"JobId={job_id()}", "Requeue=0")


def was_cancelled(other_id: str) -> bool:
    answer = call("squeue", "--all", "--states=all", f"--jobs={other_id}", "--noheader", "--format=%T")
    return "CANCELLED" in answer.stdout.split()


def node_names() -> list[str]:
    return insist("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).stdout.split()


def shrink(nodes: int) -> None:
    """Gives the other nodes back. Where a site forbids that, they stay idle."""
    hosts = node_names()
    surplus = [host for host in hosts if host != os.environ["SLURMD_NODENAME"]][nodes - 1 :]
    kept = ",".join(host for host in hosts if host not in surplus)
    with tempfile.TemporaryDirectory() as folder:  # scontrol leaves scripts where it is called
        call("scontrol", "update", f"JobId={job_id()}", f"NodeList={kept}", folder=Path(folder))
    os.environ.update(SLURM_JOB_NODELIST=kept, SLURM_NODELIST=kept, SLURM_JOB_NUM_NODES=str(nodes))
    os.environ.update(SLURM_NNODES=str(nodes))
    for name in ("SLURM_TASKS_PER_NODE", "SLURM_JOB_CPUS_PER_NODE"):
        os.environ.pop(name, None)


def submitters_environment() -> dict[str, str]:
    """As it was before the set-up lines ran, which a job that follows this one runs again. It stays on this cluster."""
    block = os.fsdecode(Path("/proc", os.environ[SHELL_VARIABLE], "environ").read_bytes())
    pairs = (item.partition("=")[::2] for item in block.split("\0") if item)
    return {name: value for name, value in pairs if name not in ("SLURM_CLUSTERS", "SBATCH_CLUSTERS")}


def srun_python(resources: Resources, container: Container | None, nodes: int, code: Path) -> list[str]:
    """The command that starts a Python for each device."""
    per_node = resources.ranks_per_node
    shape = [f"--nodes={nodes}", f"--ntasks={nodes * per_node}", f"--ntasks-per-node={per_node}"]
    return [
        "srun",
        "--unbuffered",
        "--kill-on-bad-exit=1",
        "--export=ALL",  # a site's SBATCH_EXPORT=NONE would reach srun too
        *([*shape, f"--nodelist={os.environ['SLURM_JOB_NODELIST']}"] if resources.min_nodes else []),
        # Since Slurm 22.05 srun does not inherit the cores per task.
        *([f"--cpus-per-task={resources.cpus_per_device}"] if resources.cpus_per_device else []),
        *containers.after_srun(container, sys.executable, code, gpus=resources.device == "cuda"),
    ]
