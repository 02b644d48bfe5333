"""The trainer's part: the passes that are computed again, and their comparison. All ranks make the same calls."""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from training.devices.local import node_name
from training.engine.between_ranks import from_all_ranks, from_first_rank
from training.engine.engine import Engine
from training.engine.loop.feed import Batch, Feed
from training.store.attempts import Attempt
from training.store.checkpoints import Checkpoint
from training.store.run.spec import RunSpec
from training.trainer.audit.account import PASSED
from training.trainer.audit.consequences import FailedAudit, draw_consequences
from training.trainer.audit.verdict import judge
from training.trainer.digest import as_integers

# After a mismatch, every worker computes the disputed micro-batches this often, which shows who disagrees with itself.
REPEATS = 3
WORDS_PER_SUM = 1 << 22

Results = dict[int, Hashable]
"""The bits of each worker. `verdict.py` says what a worker is."""


class _Checksums:
    """Of all that a rank has computed by itself in some passes. They stay on the device until they are compared."""

    def __init__(self) -> None:
        self._sums: list[Tensor] = []

    def add(self, tensors: list[Tensor]) -> None:
        pieces = (piece for tensor in tensors for piece in as_integers(tensor.flatten()).split(WORDS_PER_SUM))
        self._sums += [piece.sum(dtype=piece.dtype) for piece in pieces]

    def of_all_workers(self, width: int) -> Results:
        everyone = from_all_ranks(hash(tuple(torch.stack(self._sums).tolist())))
        return {first: tuple(everyone[first : first + width]) for first in range(0, len(everyone), width)}


class Audits:
    def __init__(
        self,
        spec: RunSpec,
        attempt: Attempt,
        engine: Engine,
        feed: Feed,
        resumed: Checkpoint | None,
        finish_saving: Callable[[], None],
        made_progress: Callable[[], None],
    ) -> None:
        self._spec, self._attempt, self._engine, self._feed = spec, attempt, engine, feed
        self._finish_saving, self._made_progress = finish_saving, made_progress
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        self._width = spec.engine.train.context_parallel
        self._every = spec.audit_every_steps
        # Results are made of these steps, and other runs go on from them, so they cannot wait for a later audit.
        self._final_steps = {spec.goal, *spec.claim.branches}
        self._passed = attempt.note(PASSED).get("steps", [])
        self._nodes = from_all_ranks(node_name()) if self._every else []
        if self._rank == 0 and (self._every or spec.job.first_unaudited_step):
            first = (resumed.step if resumed else 0) + 1
            spec.job.note_audited(self._every and min(first, spec.job.first_unaudited_step or first), attempt)

    @contextmanager
    def watching(self, step: int, batch: Batch) -> Iterator[Callable[[], None]]:
        """Around a step. Yields what is to be called before its update, and raises there if the audit fails."""
        if not self._every or (step % self._every and step not in self._final_steps):
            yield lambda: None
            return
        shift, own = self._shift(), _Checksums()
        second = self._step_in_place_of((self._rank + shift) % self._ranks, step, batch.terms)

        def compare() -> None:
            first = own.of_all_workers(self._width)
            for worker, bits in first.items():
                if bits != second[auditor := (worker - shift) % self._ranks]:
                    again = partial(self._step_in_place_of, worker + self._rank % self._width, step, batch.terms)
                    self._engine.drop_gradients()
                    self._fail(step, [{worker: bits}, {auditor: second[auditor]}], again)
            self._note_passed(step)

        with self._engine.observed_by(own.add):
            yield compare

    def check_devices(self, step: int, batch: Batch) -> None:
        """Where training ends between two audits: all compute one micro-batch, since no later job has these devices."""
        if not self._every:
            return
        micro_batch = from_first_rank(batch.micro_batches[0])

        def one_pass() -> Results:
            return self._results_of(lambda: self._engine.gradients_of(micro_batch, self._rank % self._width))

        if len(set((results := one_pass()).values())) > 1:
            self._fail(step, [results], one_pass)

    def _shift(self) -> int:
        """From a rank to the one whose work it audits: on the next node, or else the next worker."""
        per_node = self._nodes.count(self._nodes[0]) if len(set(self._nodes)) > 1 else 1
        return -(-per_node // self._width) * self._width

    def _step_in_place_of(self, rank: int, step: int, terms: int) -> Results:
        batches = self._feed.read_part(step, self._engine.micro_batches(step, rank))
        return self._results_of(lambda: self._engine.dry_passes(step, batches, terms, rank))

    def _results_of(self, passes: Callable[[], object]) -> Results:
        checksums = _Checksums()
        with self._engine.observed_by(checksums.add):
            passes()
        self._made_progress()
        return checksums.of_all_workers(self._width)

    def _note_passed(self, step: int) -> None:
        if self._rank == 0:
            self._passed.append({"step": step, "time": round(time.time(), 1)})
            self._attempt.write_note(PASSED, steps=self._passed)
            self._spec.job.note_audited(step + (step in self._final_steps), self._attempt)

    def _fail(self, step: int, so_far: list[Results], again: Callable[[], Results]) -> NoReturn:
        rounds, workers = [*so_far, *(again() for _ in range(REPEATS))], range(0, self._ranks, self._width)
        nodes = {first: tuple(dict.fromkeys(self._nodes[first : first + self._width])) for first in workers}
        verdict = judge({worker: [each[worker] for each in rounds if worker in each] for worker in workers}, nodes)
        devices = from_all_ranks(_device_name(self._engine.device))
        blamed = [{"node": self._nodes[rank], "rank": rank, "device": devices[rank]} for rank in verdict.blamed]
        self._finish_saving()
        message = None if self._rank else draw_consequences(self._spec, self._attempt, step, verdict, blamed)
        raise FailedAudit(from_first_rank(message))


def _device_name(device: torch.device) -> str:
    """As a site's administrators can look it up."""
    if device.type != "cuda":
        return "CPU"
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name}, GPU-{gpu.uuid}"
