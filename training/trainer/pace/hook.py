"""The trainer's part: each rank times its steps, and rank 0 compares them now and then. All make the same calls."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

import torch.distributed as dist

from training.devices.local import node_name
from training.engine.between_ranks import from_all_ranks
from training.engine.engine import Engine
from training.engine.loop.feed import Batch
from training.store.attempts import Attempt
from training.store.bad_nodes import note_bad_node, note_pace_is_back
from training.store.run.spec import RunSpec
from training.trainer.pace.slow_nodes import NOTE, SHORTEST_SECONDS, SHORTEST_STEPS, Timing, slow_nodes
from training.trainer.pace.stopwatch import Stopwatch


class Pace:
    def __init__(self, spec: RunSpec, attempt: Attempt, engine: Engine) -> None:
        self._lineage, self._attempt = spec.trajectory.lineage, attempt
        self._nodes, self._stopwatch = from_all_ranks(node_name()), Stopwatch(engine.units, engine.device)
        self._own: list[Timing] = []
        self._stretch: list[list[Timing]] = []
        self._stretch_began = time.time()
        self._slow = {found["node"]: found for found in attempt.note(NOTE).get("slow_nodes", [])}

    @contextmanager
    def watching(self, step: int, batch: Batch) -> Iterator[None]:
        if len(self._nodes) == 1:
            yield
            return
        with self._stopwatch.timing_first_pass():
            yield
        self._own.append(Timing(*self._stopwatch.seconds(), batch.micro_batches[0].input_ids.size))
        if len(self._own) == SHORTEST_STEPS:
            by_rank, self._own = from_all_ranks(self._own), []
            if dist.get_rank() == 0:
                self._stretch += map(list, zip(*by_rank, strict=True))
                self._compare(step)

    def _compare(self, step: int) -> None:
        stretch, now = self._stretch, time.time()
        is_long_enough = now - self._stretch_began >= SHORTEST_SECONDS
        if is_long_enough:
            slow = slow_nodes(self._nodes, stretch)
            for node, ratio in slow.items():
                self._slow.setdefault(
                    node, {"node": node, "first_step": step - len(stretch) + 1, "time": round(now, 1)}
                )
                self._slow[node] |= {"last_step": step, "times_as_long": round(ratio, 2)}
                note_bad_node(
                    self._lineage, node, f"it computes {ratio:.1f} times as long as the others", is_faulty=False
                )
            for node in self._slow.keys() - slow.keys():
                note_pace_is_back(self._lineage, node)
            self._stretch, self._stretch_began = [], now
        if is_long_enough or len(stretch) == SHORTEST_STEPS:
            ranks = [
                {
                    "node": node,
                    "compute_seconds": round(median(timing.computing for timing in timings), 6),
                    "waiting_seconds": round(median(timing.waiting for timing in timings), 6),
                }
                for node, timings in zip(self._nodes, zip(*stretch, strict=True), strict=True)
            ]
            self._attempt.write_note(NOTE, step=step, ranks=ranks, slow_nodes=list(self._slow.values()))
