"""Training steps of a finished run again, to get back what the store has lost of them."""

from itertools import count

from training.plan.runs import PlannedRun
from training.plan.trunks import Leg, part_of
from training.store.checkpoints import Checkpoint
from training.store.refs import Ref
from training.store.run.inventory import Inventory
from training.store.run.spec import whole_model
from training.store.trajectory import Retrace, Trajectory


def plan_retrace(run: PlannedRun) -> Leg | None:
    """None if nothing is lost, or it cannot be had back. In that case the run's notices say why."""
    stored, spec = run.stored, run.spec
    weights = _weights_wanted(stored)
    lost = [*weights, *(each.step for _, each in stored.lost_stretches if stored.chain.own.get(each.step) == each)]
    if not lost:
        return None
    earlier = (each for each in reversed(stored.chain.own.values()) if each.step < min(lost))
    base, end = next((each for each in earlier if each.resumable), None), stored.chain.own[max(lost)]
    begin = base.step if base else spec.trajectory.start
    what = f"run {spec.name}: files of steps {begin + 1} to {end.step} are needed and no longer in the store"
    hours, trajectory = _device_hours(stored, begin, end.step), _next_try(run, base, end)
    if hours > spec.settings.checkpoint.restore_hours:
        run.notices.append(f"{what}. To train them again, set checkpoint.restore_hours above {hours:.3g}")
    elif trajectory is None:
        run.notices.append(f"{what}. Trained again on {spec.settings.resources.ranks} rank(s), they gave other bits")
    elif not _can_begin(run, base):
        run.notices.append(f"{what}, and neither is the step of the run that it goes on from")
    else:
        run.notices.append(f"{what}; training them again")
        records = [step for step in stored.chain.own if begin < step <= end.step]
        return Leg(run, part_of(spec, trajectory).model_copy(update={"records_at": records}), begin, weights_at=weights)
    return None


def _weights_wanted(stored: Inventory) -> set[int]:
    steps = {step for step, _ in stored.lost_evaluations}
    steps |= {step for step, _ in stored.gaps if step == stored.spec.trajectory.steps}
    if not stored.is_exported and stored.step_to_export is not None:
        steps.add(stored.step_to_export)
    return {step for step in steps if step in stored.chain.own and not stored.kept(step)}


def _next_try(run: PlannedRun, base: Checkpoint | None, end: Checkpoint) -> Trajectory | None:
    """None if a try on these ranks has forked already, and so would the next."""
    resources = run.spec.settings.resources
    for number in count(1):
        tag = f"{base.step if base else 0}-{resources.ranks}{resources.device}-{number}"
        retrace = Retrace(tag=tag, base=base.name if base else None)
        # Step 0 comes before the first step, but a run has at least one.
        trajectory = run.spec.trajectory.until(max(end.step, 1)).model_copy(update={"retrace": retrace})
        reached = trajectory.final() if Ref.read(trajectory.ref_file) else None
        if reached is None:
            return trajectory
        if reached != run.stored.chain.own.get(trajectory.steps, reached):
            break
    return None


def _can_begin(run: PlannedRun, base: Checkpoint | None) -> bool:
    spec = run.spec
    if spec.takes_over:
        return bool(base or spec.resumable_origin())
    return not spec.ancestors or run.store.holds(whole_model(spec.ancestors[0]))


def _device_hours(stored: Inventory, begin: int, end: int) -> float:
    """At the pace of the newest step that is on record."""
    record = next(filter(None, (each.record for each in reversed(stored.chain.own.values()) if each.step)), None)
    if record is None:
        return (end - begin) / 3600  # at a guess, a device-second per step
    return record.device_seconds / (record.step - stored.spec.trajectory.start) * (end - begin) / 3600
