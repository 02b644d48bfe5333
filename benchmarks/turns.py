"""Contenders in processes of their own, which take one timed step when asked. Any venv with torch can run one."""

import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch

from benchmarks.shapes import ON_GPU, Shape

REPOSITORY = Path(__file__).parents[1]


@dataclass(frozen=True)
class Seat:
    """One process of a contender. Seats with the same folder are the ranks of one run."""

    shape: Shape
    folder: Path
    cores: int
    settings: dict[str, Any] = field(default_factory=dict)
    """samerun's `train` section and `attention`, or a peer's options."""
    rank: int = 0
    ranks: int = 1


class Step(NamedTuple):
    seconds: float
    peak_bytes: int
    """On a GPU, of its tensors. On a CPU, the resident memory of all the contender's processes together."""


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


class Contender:
    """`worker` names a function. It is given its seat and `next_turn`, which it calls after each step."""

    def __init__(self, worker: str, *seats: Seat, python: str = sys.executable) -> None:
        self.worker, self.seats, self._python = worker, seats, python
        self._processes: list[subprocess.Popen] = []
        self._pipes: list[Connection] = []

    def step(self) -> Step:
        """The first call starts the processes. Raises an EOFError if one of them has failed."""
        if not self._pipes:
            self._start()
        for pipe, seat in zip(self._pipes, self.seats, strict=True):
            pipe.send((self.worker, seat))
        seconds, memory = zip(*(pipe.recv() for pipe in self._pipes), strict=True)
        return Step(max(seconds), sum(memory))

    def stop(self) -> None:
        for process in self._processes:
            process.kill()
            process.wait()

    def _start(self) -> None:
        for seat in self.seats:
            seat.folder.mkdir(exist_ok=True)
            ours, theirs = Pipe()
            with theirs:
                command = [self._python, "-m", "benchmarks.turns", str(theirs.fileno())]
                self._processes.append(subprocess.Popen(command, cwd=REPOSITORY, pass_fds=[theirs.fileno()]))
            self._pipes.append(ours)


def _work(pipe: Connection) -> None:
    start = 0.0

    def next_turn() -> None:
        nonlocal start
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        pipe.send((now() - start, torch.cuda.max_memory_allocated() if ON_GPU else resident))
        pipe.recv()
        start = now()

    name, seat = pipe.recv()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: seat.cores])
    torch.set_num_threads(seat.cores)
    worker: Callable[[Seat, Callable[[], None]], None] = resolve_name(name)
    start = now()
    worker(seat, next_turn)


if __name__ == "__main__":
    _work(Connection(int(sys.argv[1])))
