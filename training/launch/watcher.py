"""One thread that waits for all of a call's training jobs and Slurm jobs."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from training.launch.slurm.queue import QUEUE

# With many runs a round is real work, and a longer rest leaves the core to them.
REST_PER_WORK, LONGEST_REST_SECONDS = 10, 2


class Awaited(Protocol):
    def poll(self) -> bool:
        """Does what is due, and returns whether the wait is over. Raises if it has failed."""

    def cancel(self) -> None: ...


class Watcher:
    def __init__(self, round_seconds: float) -> None:
        """A round reads files. The queue decides how often Slurm is asked."""
        self._round_seconds = round_seconds
        QUEUE.backs_off = True
        self._waits: dict[Awaited, Callable[[Exception | None], None]] = {}
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def add(self, awaited: Awaited, on_end: Callable[[Exception | None], None]) -> None:
        """`on_end` gets what has gone wrong, if anything."""
        self._waits[awaited] = on_end

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        while self._waits:
            self._waits.popitem()[0].cancel()

    def _watch(self) -> None:
        work = 0.0
        while not self._closed.wait(max(self._round_seconds, min(REST_PER_WORK * work, LONGEST_REST_SECONDS))):
            before = time.thread_time()
            for awaited in list(self._waits):
                try:
                    is_over, error = not self._closed.is_set() and awaited.poll(), None
                except Exception as failure:  # one run's trouble must not end the watch over the others
                    is_over, error = True, failure
                if is_over:
                    with suppress(OSError):  # such as a terminal that is gone
                        self._waits.pop(awaited)(error)
            work = time.thread_time() - before
