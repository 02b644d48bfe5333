"""A training job on this machine: a supervisor, detached from the terminal, and a process per rank."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from training.launch.restarts import conclude
from training.spec import RunSpec
from training.store.attempts import Attempt, Job
from training.trainer.rank import ATTEMPT_VARIABLE, MEMORY_ADVICE, RENDEZVOUS_VARIABLE


def submit(spec: RunSpec, run_file: Path) -> str:
    """The lock passes to the supervisor and its ranks, so the job is alive exactly while one of them is."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(spec.code), os.getenv("PYTHONPATH")]))}
    with _lock_file(spec.job).open("a") as lock, (spec.job.folder / "supervisor.log").open("a") as log:
        fcntl.flock(lock, fcntl.LOCK_EX)
        supervisor = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, run_file, str(lock.fileno())],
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


def _supervise(run_file: Path, lock: int) -> None:
    spec = RunSpec.read(run_file)
    ranks: list[subprocess.Popen] = []

    def pass_on(number: int, _: object) -> None:
        for rank in ranks:
            rank.send_signal(number)

    signal.signal(signal.SIGTERM, lambda *_: spec.job.stop_request.touch())
    signal.signal(signal.SIGUSR2, pass_on)
    restart = True
    while restart:
        attempt = spec.job.begin_attempt(str(os.getpid()), spec.settings.resources.ranks, spec.trajectory.resume_step())
        ranks[:] = _start_ranks(spec, run_file, attempt, lock)
        _report_kills(wait_for(ranks), attempt)
        restart = conclude(spec, attempt)


def rank_environments(count: int, folder: Path) -> list[dict[str, str]]:
    """The ranks meet through a file in `folder` and talk over loopback, so no port is open to the network."""
    shared = {RENDEZVOUS_VARIABLE: f"file://{folder / 'rendezvous'}", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    return [
        os.environ | shared | {"WORLD_SIZE": str(count), "RANK": str(n), "LOCAL_RANK": str(n)} for n in range(count)
    ]


def wait_for(ranks: list[subprocess.Popen]) -> list[int | None]:
    """The first rank to fail takes the others with it. Returns the exit codes at that moment."""
    while not any(codes := [rank.poll() for rank in ranks]) and None in codes:
        time.sleep(0.05)
    for rank in ranks:
        rank.kill()
        rank.wait()
    return codes


def _start_ranks(spec: RunSpec, run_file: Path, attempt: Attempt, lock: int) -> list[subprocess.Popen]:
    # Ranks inherit the mask and lift it when their handlers are in place, so that no early signal kills them.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR2, signal.SIGTERM})
    ranks = [
        subprocess.Popen(
            [sys.executable, "-P", "-m", "training.trainer", run_file],
            env=environment | {ATTEMPT_VARIABLE: str(attempt.folder)},
            pass_fds=[lock],
        )
        for environment in rank_environments(spec.settings.resources.ranks, attempt.staging)
    ]
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    attempt.write_note("processes", pids=[rank.pid for rank in ranks])
    return ranks


def _report_kills(codes: list[int | None], attempt: Attempt) -> None:
    for number, code in enumerate(codes):
        if code and code < 0:
            hint = f". If memory ran out: {MEMORY_ADVICE}" if -code == signal.SIGKILL else ""
            attempt.report_fault(number, "killed", f"rank {number} got {signal.Signals(-code).name}{hint}")


if __name__ == "__main__":
    _supervise(Path(sys.argv[1]), int(sys.argv[2]))
