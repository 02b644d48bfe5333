"""What reaches a rank from outside: signals, a stop request, a newer attempt, and the passing of time."""

import faulthandler
import os
import signal
import threading
import time
from enum import IntEnum

from training.store.attempts import Attempt, Job

START_UP_SECONDS = 600
NOTICES = {signal.SIGUSR2, signal.SIGTERM}


class Flag(IntEnum):
    """What a rank asks of all ranks after the current step. The highest wins."""

    NONE = 0
    SAVE = 1
    WARNED = 2
    TERMINATED = 3
    STOPPED = 4

    @property
    def ends_attempt(self) -> bool:
        return self > Flag.SAVE


class Watch:
    """Handlers only raise the flag: a save is collective, so it has to wait until all ranks have agreed on it."""

    def __init__(self) -> None:
        self.flag = Flag.NONE
        self._deadline = self._patience = float("inf")
        self._awake = 0.0
        """Seconds in which this process could run. Slurm may suspend it, while the clock goes on."""
        flags = {signal.SIGUSR2: Flag.WARNED, signal.SIGTERM: Flag.TERMINATED, signal.SIGINT: Flag.STOPPED}
        for number, flag in flags.items():
            signal.signal(number, lambda *_, flag=flag: self._raise(flag))  # type: ignore[misc]
        signal.pthread_sigmask(signal.SIG_UNBLOCK, NOTICES)

    def guard(self, job: Job, attempt: Attempt, rank: int, hang_seconds: float) -> None:
        self._patience = hang_seconds
        self.allow_for_start_up()
        threading.Thread(target=self._patrol, args=(job, attempt, rank, os.getppid()), daemon=True).start()

    def allow_for_start_up(self) -> None:
        self._deadline = self._awake + max(self._patience, START_UP_SECONDS)

    def made_progress(self) -> None:
        self._deadline = self._awake + self._patience

    def _raise(self, flag: Flag) -> None:
        self.flag = max(self.flag, flag)

    def _patrol(self, job: Job, attempt: Attempt, rank: int, parent: int) -> None:
        # Thousands of ranks must not hammer a shared file system, and one rank's flag is enough.
        while not attempt.fenced:
            if rank == 0 and job.stop_request.exists():
                self._raise(Flag.STOPPED)
            if os.getppid() != parent:
                self._raise(Flag.TERMINATED)
            if self._awake > self._deadline:
                faulthandler.dump_traceback()
                message = f"no progress for {self._patience / 60:g} minutes (resources.hang_minutes)"
                attempt.report_fault(rank, "hang", message)
                break
            pause, before = 0.25 if rank == 0 else 2, time.monotonic()
            time.sleep(pause)
            self._awake += min(time.monotonic() - before, 2 * pause)
        os._exit(1)
