"""The trainer's part in a rollback: it sees the spike, and later looks into the batches that were abandoned."""

import math

import torch.distributed as dist

from training.data.batches.sizes import batch_size_at
from training.engine.between_ranks import Gather, from_first_rank
from training.engine.engine import Engine, StepResult
from training.engine.loop.feed import Feed
from training.engine.loop.rollback import RecentLosses, after_all_rollbacks, roll_back
from training.errors import notify
from training.store.checkpoints import Checkpoint
from training.store.files import write_json
from training.store.run.spec import RunSpec
from training.trainer.guards import Guard
from training.trainer.rollback.account import described, row_losses_file


class Rollbacks(Guard):
    """All ranks have the same losses, and so come to the same decision."""

    @staticmethod
    def where_to_go_on(spec: RunSpec) -> RunSpec:
        spec = spec.current().on(after_all_rollbacks(spec.trajectory, spec.settings.train))
        spec.trajectory.note_rollbacks()
        return spec

    def __init__(self, spec: RunSpec, engine: Engine, resumed: Checkpoint | None) -> None:
        self._spec, self._trajectory, self._engine = spec, spec.trajectory, engine
        self._abandoned = self._trajectory.abandoned()
        self._recent: RecentLosses | None = None
        if (rules := self._trajectory.rollback) and self._trajectory.reach:
            self._recent = from_first_rank(
                None if dist.get_rank() else RecentLosses.up_to(resumed, self._trajectory, rules)
            )

    def rejects(self, step: int, result: StepResult) -> bool:
        if self._recent is None:
            return False
        self._recent.add(step, result.loss)
        return not result.finite or self._recent.has_spiked

    def send_back(self, detected_at: int) -> None:
        if not dist.get_rank():
            trajectory = roll_back(self._trajectory, self._spec.settings.train, detected_at)
            trajectory.note_rollbacks()
            notify(f"{self._spec.name}: rollback {len(trajectory.rollbacks)}: {described(trajectory.rollbacks[-1])}")

    def at_step(self, step: int, gather: Gather) -> None:
        """At the step that it went back to, measures the abandoned rows for `samerun inspect`."""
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
        rows = batch_size_at(self._spec.settings.train, step)
        return [(row, 1) for row in range(dist.get_rank(), rows, dist.get_world_size())]

    def _row_losses(self, feed: Feed, step: int, gather: Gather) -> list[float] | None:
        rows, own, parts = batch_size_at(self._spec.settings.train, step), feed.read(step).micro_batches, []
        for turn in range(math.ceil(rows / dist.get_world_size())):
            row = own[turn] if turn < len(own) else None
            gathered = gather((self._engine.sums(row)["loss"], row.terms if row else 0))
            if gathered is None:
                return None
            parts += gathered
        return [loss / max(count, 1) for loss, count in parts[:rows]]
