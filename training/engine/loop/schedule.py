"""The learning rate and the number of the batch, as pure functions of the step."""

import math
from collections.abc import Callable

from training.data.batches.sizes import batch_size_at, sequences_between
from training.errors import UserError
from training.settings.schedule import Schedule
from training.settings.train import Train
from training.store.eras import Segment
from training.store.trajectory import Trajectory


def _line(done: int, begin: float, end: float, first: float, last: float) -> float:
    return first + (last - first) * (done - begin) / (end - begin)


def _cosine(done: int, begin: float, end: float, first: float, last: float) -> float:
    return last + (first - last) * (1 + math.cos(math.pi * (done - begin) / (end - begin))) / 2


SHAPES: dict[str, Callable[..., float]] = {
    "constant": lambda done, lr: lr,
    "linear": _line,
    "cosine": _cosine,
    "staircase": lambda done, lr, gamma, length: lr * gamma ** (done // length),
}


def build_schedule(settings: Schedule, peak: float, steps: int, steps_per_epoch: int | None) -> list[Segment]:
    warmup = settings.warmup_steps or round((settings.warmup_ratio or 0) * steps)
    floor = settings.min_lr or (settings.min_lr_ratio or 0) * peak
    pieces: list[tuple[int, str, tuple[float, ...]]] = [(0, "linear", (0, warmup, settings.warmup_start_lr, peak))]
    if settings.name in ("cosine", "linear"):
        end = max(settings.decay_until_step or steps, warmup)
        begin = 0 if (settings.name, settings.cosine_from) == ("cosine", "start") else warmup
        pieces += [(warmup, settings.name, (begin, end, peak, floor)), (end, "constant", (floor,))]
    elif settings.name == "epoch_decay":
        assert settings.gamma and steps_per_epoch
        stairs = (max(warmup, steps_per_epoch), "staircase", (peak, settings.gamma, steps_per_epoch))
        pieces += [(warmup, "constant", (peak,)), stairs]
    else:
        pieces.append((warmup, "constant", (peak,)))
    if settings.name == "wsd":
        begin = steps - (settings.cooldown_steps or max(1, round((settings.cooldown_ratio or 0) * steps)))
        if begin < warmup:
            key = "cooldown_ratio" if settings.cooldown_ratio else "cooldown_steps"
            raise UserError(f"schedule.{key}: warm-up and cooldown take more than the run's {steps} steps")
        pieces.append((begin, "linear", (begin, steps, peak, floor)))
    # Of pieces with one start, such as a warm-up of no steps and what follows it, the last counts.
    segments = {start: _simplest(start, shape, tuple(map(float, values))) for start, shape, values in pieces}
    return list(segments.values())


def _simplest(start: int, shape: str, parameters: tuple[float, ...]) -> Segment:
    if shape in ("linear", "cosine") and parameters[2] == parameters[3]:
        return Segment(start, "constant", parameters[3:])
    return Segment(start, shape, parameters)


def learning_rate(trajectory: Trajectory, step: int) -> float:
    """The rate that step `step`, counted from 1, applies."""
    segment = next(segment for segment in reversed(trajectory.schedule) if segment.start < step)
    return SHAPES[segment.shape](step - 1, *segment.parameters)


def batch_number(trajectory: Trajectory, step: int) -> int:
    """The batch that a step trains on: the step's own, unless earlier batches are skipped."""
    for first, last in trajectory.skips:
        if first <= step:
            step += last - first + 1
    return step


def samples_of_step(trajectory: Trajectory, train: Train, step: int) -> range:
    """Which of the run's samples a step trains on. A skipped batch is as large as the one that takes its place."""
    first_sample, skipped = sequences_between(train, trajectory.start, step - 1), 0
    for first, last in trajectory.skips:
        if trajectory.start < (at := first - skipped) <= step:
            first_sample += (last - first + 1) * batch_size_at(train, at)
        skipped += last - first + 1
    return range(first_sample, first_sample + batch_size_at(train, step))
