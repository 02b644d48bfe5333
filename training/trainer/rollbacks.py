"""The trainer's part in a rollback: it sees the spike, and later looks into the batches that were abandoned."""

import math
from collections.abc import Callable

import torch.distributed as dist

from training.engine.between_ranks import from_first_rank
from training.engine.engine import Engine, StepResult
from training.errors import notify
from training.loop.feed import Feed
from training.loop.rollback import after_all_rollbacks, roll_back
from training.run.spec import RunSpec
from training.run.spikes import RecentLosses, described, row_losses_file
from training.store.checkpoints import Checkpoint
from training.store.files import write_json

Gather = Callable[[tuple[float, int]], list[tuple[float, int]] | None]


def agree_on_way(spec: RunSpec) -> RunSpec:
    """Rank 0 looks for all, since nodes may see a new file at different times."""
    if not dist.get_rank():
        spec = spec.current().on(after_all_rollbacks(spec.trajectory, spec.settings.train))
        spec.trajectory.note_rollbacks()
    return spec.on(from_first_rank(spec.trajectory))


class Rollbacks:
    """All ranks make the same calls. They have the same losses, and so come to the same decision."""

    def __init__(self, spec: RunSpec, engine: Engine, resumed: Checkpoint | None) -> None:
        self._spec, self._way, self._engine = spec, spec.trajectory, engine
        self._abandoned = self._way.abandoned()
        self._recent: RecentLosses | None = None
        if (rules := self._way.rollback) and self._way.reach:
            self._recent = from_first_rank(None if dist.get_rank() else RecentLosses.up_to(resumed, self._way, rules))

    def is_called_for(self, step: int, result: StepResult) -> bool:
        if self._recent is None:
            return False
        self._recent.add(step, result.loss)
        return not result.finite or self._recent.has_spiked

    def note(self, detected_at: int) -> None:
        if not dist.get_rank():
            way = roll_back(self._way, self._spec.settings.train, detected_at)
            way.note_rollbacks()
            notify(f"{self._spec.name}: rollback {len(way.rollbacks)}: {described(way.rollbacks[-1])}")

    def measure_abandoned_rows(self, step: int, gather: Gather) -> None:
        """For `samerun inspect`, at the step that a rollback went back to. It yields to a signal."""
        for left, note in self._abandoned:
            if note.back_to != step or from_first_rank(row_losses_file(left, note).exists()):
                continue
            feed, losses = Feed(self._spec.on(left), self._own_rows), {}
            for abandoned in range(step + 1, note.detected_at + 1):
                if (measured := self._row_losses(feed, abandoned, gather)) is None:
                    return
                losses[abandoned] = measured
            if not dist.get_rank():
                write_json(row_losses_file(left, note), losses)

    def _own_rows(self, step: int) -> list[tuple[int, int]]:
        rows = self._spec.settings.train.batch_size_at(step)
        return [(row, 1) for row in range(dist.get_rank(), rows, dist.get_world_size())]

    def _row_losses(self, feed: Feed, step: int, gather: Gather) -> list[float] | None:
        rows, own, parts = self._spec.settings.train.batch_size_at(step), feed.read(step).micro_batches, []
        for turn in range(math.ceil(rows / dist.get_world_size())):
            row = own[turn] if turn < len(own) else None
            gathered = gather((self._engine.sums(row)["loss"], row.terms if row else 0))
            if gathered is None:
                return None
            parts += gathered
        return [loss / max(terms, 1) for loss, terms in parts[:rows]]
