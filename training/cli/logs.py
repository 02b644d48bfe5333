"""`samerun logs`."""

import sys
import time
from argparse import Namespace
from pathlib import Path

from training.cli.common import chosen_spec, open_planner
from training.errors import UserError, notify
from training.launch.jobs import is_alive
from training.launch.slurm.queue import QUEUE
from training.store.attempts import Attempt, Job


def main(arguments: Namespace) -> None:
    spec = chosen_spec(open_planner(arguments), arguments.run)
    job, attempts = spec.job, spec.job.attempts()
    if not (job.submission or attempts):
        raise UserError(f"run {spec.name} has had no training job yet, or shares all its steps with another run")
    ranks = attempts[-1].note("start").get("ranks") if attempts else None
    if ranks and not 0 <= (arguments.rank or 0) < ranks:
        raise UserError(f"--rank {arguments.rank}: the ranks of run {spec.name} are 0 to {ranks - 1}")
    if len(attempts) > 1:
        notify(f"the logs of {len(attempts) - 1} earlier attempt(s) are in {attempts[0].folder.parent}")
    QUEUE.backs_off, tail = True, Tail()
    while True:
        goes_on = arguments.follow and is_alive(job)  # asked first, so that its last lines are not missed
        for log in _logs(job, job.attempts()[max(0, len(attempts) - 1) :], arguments.rank):
            tail.show_new_part(log)
        if not goes_on:
            break
        time.sleep(1)
    if not tail.current:
        notify(f"job {job.submission.get('job_id')} of run {spec.name} has not written anything yet")


def _logs(job: Job, attempts: list[Attempt], rank: int | None) -> list[Path]:
    """What goes wrong before the ranks start, such as a line of `resources.setup`, is in the log of the job itself."""
    is_local = job.submission.get("launcher") == "local"
    logs = [job.folder / ("supervisor.log" if is_local else f"slurm/{job.submission.get('job_id')}.log")]
    for attempt in attempts:
        ranks = sorted({0, attempt.first_fault().get("rank", 0)}) if rank is None else [rank]
        logs += map(attempt.log, ranks)
    return logs


class Tail:
    """Prints files as they grow, each part under the name of its file."""

    def __init__(self) -> None:
        self.current: Path | None = None
        self._shown: dict[Path, int] = {}

    def show_new_part(self, path: Path) -> None:
        if not path.exists():
            return
        with path.open("rb") as file:
            file.seek(self._shown.get(path, 0))
            while block := file.read(1 << 20):
                if path != self.current:
                    print(f"==> {path} <==", flush=True)
                    self.current = path
                sys.stdout.buffer.write(block)
                sys.stdout.flush()
            self._shown[path] = file.tell()
