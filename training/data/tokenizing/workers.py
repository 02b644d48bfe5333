"""Spreads the batches of a piece that cannot be cut, such as a compressed file, over the job's cores."""

import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

MOST_WORKERS = 8  # the one process that reads the file cannot feed more


def available_workers() -> int:
    return min(len(os.sched_getaffinity(0)), int(os.environ.get("SLURM_CPUS_ON_NODE", MOST_WORKERS)), MOST_WORKERS)


def in_order(work: Callable[..., Any], calls: Iterable[tuple], workers: int) -> Iterator[Any]:
    """The results of `work` for each tuple of arguments. Only a few are under way at a time, so memory stays flat."""
    under_way: deque[Future] = deque()
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), initializer=_end_with_parent) as pool:
        for arguments in calls:
            under_way.append(pool.submit(work, *arguments))
            if len(under_way) > 2 * workers:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()


def _end_with_parent() -> None:
    def wait() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
