"""Where a rollback goes back to and what it skips, as a pure function of the step at which the spike showed."""

from training.loop.schedule import batch_number, samples_of_step
from training.run.spikes import first_spike
from training.settings.train import Train
from training.store.rollbacks import RollbackNote
from training.store.trajectory import Trajectory


def roll_back(way: Trajectory, train: Train, detected_at: int) -> Trajectory:
    """Never to before the last rollback's step, so that a step that is out of reach is settled for good."""
    rules = way.rollback
    assert rules
    back_to = max(detected_at - rules.reach, way.rollbacks[-1].back_to if way.rollbacks else way.start)
    # Counted in samples, since a skipped batch is as large as the one that takes its place, also within a ramp.
    begin, end = (samples_of_step(way, train, back_to + step) for step in (1, rules.reach + rules.margin_steps))
    first, batches = batch_number(way, back_to + 1), -((begin.start - end.stop) // len(begin))
    skipped = (first, first + batches - 1)
    return way.after_rollback(
        RollbackNote(detected_at=detected_at, back_to=back_to, skipped=skipped, skips_before=way.skips)
    )


def after_all_rollbacks(way: Trajectory, train: Train) -> Trajectory:
    """Also those that nobody has noted: the steps may have been trained without `rollback`, or by a job that died."""
    while (way := way.current()).reach and (detected_at := first_spike(way)):
        way = roll_back(way, train, detected_at)
    return way
