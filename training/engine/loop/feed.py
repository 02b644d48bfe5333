"""This rank's part of each step's batch, read one step ahead."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from training.data.batches.batches import TrainingBatches
from training.data.batches.samples import MicroBatch, Sample
from training.data.batches.sizes import batch_size_at
from training.engine.loop.schedule import samples_of_step
from training.errors import UserError
from training.store.run.spec import RunSpec


@dataclass(frozen=True)
class Batch:
    micro_batches: list[MicroBatch]
    terms: int
    """What the loss is averaged over: the supervised tokens of all ranks, or their pairs."""
    tokens: int
    positions: dict[str, int]
    """Samples taken from each source once this batch is done."""
    metrics: dict[str, float | None] = field(default_factory=dict)
    """What was measured in making it."""
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """Rows for the step's record, by the name of their table."""


class NoBatch(UserError):
    """A step's batch could not be made. All ranks raise it alike, so the steps before it can still be saved."""


class Feed:
    def __init__(self, spec: RunSpec, layout: Callable[[int], list[tuple[int, int]]] | None = None) -> None:
        """`layout` gives the first row and the number of rows of each micro-batch of a step. Default: all as one."""
        self._trajectory, self._train = spec.trajectory, spec.settings.train
        self._layout = layout or (lambda step: [(0, batch_size_at(self._train, step))])
        self._batches = TrainingBatches(spec.data, _start_positions(spec))
        self._reader = ThreadPoolExecutor(1)  # a thread, since a signal to the job would kill worker processes
        self._ahead: dict[int, Future[Batch]] = {}

    def take(self, step: int) -> Batch | None:
        """None if a signal has come before the batch was made."""
        ready = self._ahead.pop(step, None) or self._reader.submit(self.read, step)
        self._ahead = {step + 1: self._reader.submit(self.read, step + 1)}
        return ready.result()

    def read(self, step: int) -> Batch:
        samples = samples_of_step(self._trajectory, self._train, step)
        micro_batches = self._micro_batches(step, self._layout(step))
        return Batch(micro_batches, *self._batches.counts(samples), self.positions(step))

    def positions(self, step: int) -> dict[str, int]:
        stop = samples_of_step(self._trajectory, self._train, step).stop
        return self._batches.positions(range(stop, stop))

    def trial_batch(self, step: int) -> MicroBatch:
        """One that is like the step's, and there at once."""
        return self.read(step).micro_batches[0]

    def read_part(self, step: int, layout: list[tuple[int, int]]) -> list[MicroBatch]:
        """Other micro-batches than its own. The thread that reads ahead does it, since the two share their caches."""
        return self._reader.submit(self._micro_batches, step, layout).result()

    def rows(self, step: int) -> list[Sample]:
        """Where each row of the step's whole batch lies in the token files."""
        return self._batches.rows(samples_of_step(self._trajectory, self._train, step))

    def _micro_batches(self, step: int, layout: list[tuple[int, int]]) -> list[MicroBatch]:
        samples = samples_of_step(self._trajectory, self._train, step)
        return [self._batches.micro_batch(samples, first, rows) for first, rows in layout]


def _start_positions(spec: RunSpec) -> dict[str, int] | None:
    if not spec.takes_over:
        return None
    origin = spec.origin_checkpoint()
    if not (origin and (record := origin.record)):
        raise UserError(f"the batches of run {spec.name} are known once the run that it goes on from has got there")
    return record.positions
