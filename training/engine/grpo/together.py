"""Ranks that work for different lengths of time, and yet all stop within a second of a signal or a failure."""

import time
from collections.abc import Callable
from typing import Any

from training.engine.between_ranks import Gather
from training.engine.loop.feed import NoBatch

SECONDS_BETWEEN_MEETINGS = 1


class _Ended(Exception):
    """The ranks have agreed to stop. Its argument is what they last told each other, or None after a signal."""


def work_together(work: Callable[[Callable[[], None]], Any], gather: Gather) -> list[Any] | NoBatch | None:
    """Each rank's result, the first failure, or None after a signal. `work` is given a function to call often."""
    met_at = time.monotonic()

    def meet(state: bool | NoBatch) -> bool:
        """Whether all are done."""
        nonlocal met_at
        states = gather(state)
        if states is None or any(isinstance(each, NoBatch) for each in states):
            raise _Ended(states)
        met_at = time.monotonic()
        return all(states)

    def pulse() -> None:
        if time.monotonic() - met_at > SECONDS_BETWEEN_MEETINGS:
            meet(False)

    try:
        try:
            result = work(pulse)
        except NoBatch as failure:
            meet(failure)
        while not meet(True):
            pass
    except _Ended as ending:
        return next((each for each in ending.args[0] or () if isinstance(each, NoBatch)), None)
    return gather(result)
