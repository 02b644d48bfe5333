"""Whether the loss has spiked. The answer follows from the losses of the last few steps and from nothing else."""

from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import median

from training.errors import UserError
from training.settings.rollback import FEWEST_EARLIER_LOSSES, Rollback
from training.store.checkpoints import METRICS, Checkpoint, Row
from training.store.rollbacks import RollbackNote
from training.store.trajectory import Trajectory

# A batch whose gradient is this many times the usual one can do harm while its own loss looks normal.
SUSPECT_GRADIENT = 5


class RecentLosses:
    def __init__(self, rules: Rollback) -> None:
        self._rules, self._step = rules, 0
        self._losses: deque[float] = deque(maxlen=rules.window_steps + rules.patience_steps)

    @classmethod
    def up_to(cls, checkpoint: Checkpoint | None, way: Trajectory, rules: Rollback) -> "RecentLosses":
        recent, step = cls(rules), checkpoint.step if checkpoint else 0
        after = max(step - rules.window_steps - rules.patience_steps, way.start)
        for row in way.chain_of(checkpoint).rows(METRICS, after):
            recent.add(int(row["step"]), float(row["loss"]))
        return recent

    def add(self, step: int, loss: float) -> None:
        if step != self._step + 1:  # the steps between are lost
            self._losses.clear()
        self._step = step
        self._losses.append(loss)

    @property
    def has_spiked(self) -> bool:
        """Whether each of the last steps had a loss well above that of the steps before them."""
        rules, losses = self._rules, list(self._losses)
        earlier, last = losses[: -rules.patience_steps], losses[-rules.patience_steps :]
        if len(earlier) < FEWEST_EARLIER_LOSSES or (rise := min(last) - median(earlier)) <= rules.min_rise:
            return False
        # From step to step, so that a loss that is falling fast does not pass for a noisy one.
        noise = median(abs(later - loss) for loss, later in pairwise(earlier))
        return rise > rules.min_rise_over_noise * noise


def first_spike(way: Trajectory) -> int | None:
    """The first stored step on the way at which a spike shows, or at which the run has diverged."""
    if way.rollback is None:
        return None
    chain, recent = way.chain(), RecentLosses(way.rollback)
    for row in chain.rows(METRICS, way.start):
        recent.add(int(row["step"]), float(row["loss"]))
        if recent.has_spiked:
            return int(row["step"])
    return chain.head.step if chain.head and chain.head.diverged else None


def numbered_rollback(way: Trajectory, number: int) -> tuple[Trajectory, RollbackNote]:
    """The one that a user asks for with `--rollback`, and the way that it left."""
    if not 1 <= number <= len(way.rollbacks):
        raise UserError(f"--rollback: the run has had {len(way.rollbacks)} rollback(s), which count from 1")
    return way.abandoned()[number - 1]


def abandoned_rows(left: Trajectory, note: RollbackNote) -> Iterator[Row]:
    """The metrics of the steps that a rollback has abandoned."""
    return (row for row in left.chain().rows(METRICS, note.back_to) if int(row["step"]) <= note.detected_at)


def suspect_step(left: Trajectory, note: RollbackNote) -> int:
    """The step whose batch most likely began the spike."""
    assert left.rollback
    rows = left.chain().rows(METRICS, max(note.back_to - left.rollback.window_steps, left.start))
    norms = {int(row["step"]): float(row["grad_norm"]) for row in rows}
    if (diverged := left.divergence()) and diverged.step == note.detected_at:
        return note.detected_at
    first_high = max(note.detected_at - left.rollback.patience_steps, note.back_to) + 1
    usual = median([norm for step, norm in norms.items() if step < first_high] or [0])
    is_step_before = first_high - 1 > note.back_to and norms.get(first_high - 1, 0) > SUSPECT_GRADIENT * usual
    return first_high - is_step_before


def row_losses_file(left: Trajectory, note: RollbackNote) -> Path:
    """Holds, for each abandoned step, the loss of each row of its batch under the weights of step `back_to`."""
    # Not beside the note, which a change of the rules such as a higher `max_times` puts into another folder.
    return left.lineage / "rollbacks" / "rows" / f"{left.name(note.detected_at)}-from-{note.back_to}.json"


def described(note: RollbackNote) -> str:
    first, last = note.skipped
    return f"went back from step {note.detected_at} to step {note.back_to}, and skips batches {first} to {last}"
