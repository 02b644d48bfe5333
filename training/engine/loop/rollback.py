"""When the loss has spiked, where the run goes back to, and what it skips. All follows from the stored losses."""

from collections import deque
from itertools import pairwise
from statistics import median

from training.engine.loop.schedule import batch_number, samples_of_step
from training.settings.rollback import FEWEST_EARLIER_LOSSES, Rollback
from training.settings.train import Train
from training.store.checkpoints import METRICS, Checkpoint
from training.store.rollbacks import RollbackNote
from training.store.trajectory import Trajectory


class RecentLosses:
    def __init__(self, rules: Rollback) -> None:
        self._rules, self._step = rules, 0
        self._losses: deque[float] = deque(maxlen=rules.window_steps + rules.patience_steps)

    @classmethod
    def up_to(cls, checkpoint: Checkpoint | None, trajectory: Trajectory, rules: Rollback) -> "RecentLosses":
        recent, step = cls(rules), checkpoint.step if checkpoint else 0
        after = max(step - rules.window_steps - rules.patience_steps, trajectory.start)
        for row in trajectory.chain_of(checkpoint).rows(METRICS, after):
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


def first_spike(trajectory: Trajectory) -> int | None:
    """The first stored step on the trajectory at which a spike shows, or at which the run has diverged."""
    if trajectory.rollback is None:
        return None
    chain, recent = trajectory.chain(), RecentLosses(trajectory.rollback)
    for row in chain.rows(METRICS, trajectory.start):
        recent.add(int(row["step"]), float(row["loss"]))
        if recent.has_spiked:
            return int(row["step"])
    return chain.head.step if chain.head and chain.head.diverged else None


def roll_back(trajectory: Trajectory, train: Train, detected_at: int) -> Trajectory:
    """Never to before the last rollback's step, so that a step that is out of reach is settled for good."""
    rules = trajectory.rollback
    assert rules
    earliest = trajectory.rollbacks[-1].back_to if trajectory.rollbacks else trajectory.start
    back_to = max(detected_at - rules.reach, earliest)
    # Counted in samples, since a skipped batch is as large as the one that takes its place, also within a ramp.
    begin, end = (samples_of_step(trajectory, train, back_to + step) for step in (1, rules.reach + rules.margin_steps))
    first, batches = batch_number(trajectory, back_to + 1), -((begin.start - end.stop) // len(begin))
    skipped = (first, first + batches - 1)
    note = RollbackNote(detected_at=detected_at, back_to=back_to, skipped=skipped, skips_before=trajectory.skips)
    return trajectory.after_rollback(note)


def after_all_rollbacks(trajectory: Trajectory, train: Train) -> Trajectory:
    """Also those that nobody has noted: the steps may have been trained without `rollback`, or by a job that died."""
    while (trajectory := trajectory.current()).reach and (detected_at := first_spike(trajectory)):
        trajectory = roll_back(trajectory, train, detected_at)
    return trajectory
