"""A training job on this machine: a supervisor, detached from the terminal."""

import fcntl
import subprocess
import sys
from pathlib import Path

from training.launch.shell import importing_from
from training.launch.warm import WarmProcess
from training.store.attempts import Job
from training.store.run.spec import RunSpec

warm: WarmProcess | None = None
"""If set, the supervisors of runs on the CPU are forked from it."""


def submit(spec: RunSpec, run_file: Path) -> str:
    """The lock passes to the supervisor and its ranks, so the job is alive exactly while one of them is."""
    words = ["training.launch.supervisor", str(run_file)]
    environment = {"HF_HUB_OFFLINE": "1"} | importing_from(spec.code)
    with _lock_file(spec.job).open("a") as lock, (spec.job.folder / "supervisor.log").open("a") as log:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if warm and spec.settings.resources.device == "cpu" and (job := warm.start(words, environment, log, lock=lock)):
            return str(job.pid)
        supervisor = subprocess.Popen(
            [sys.executable, "-P", "-m", *words],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
    return str(supervisor.pid)


def state(job: Job) -> str:
    try:
        with _lock_file(job).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return "running"
    except FileNotFoundError:
        pass
    return "ended"


def _lock_file(job: Job) -> Path:
    return job.folder / "alive.lock"
