"""How large each step's batch is, and so how many steps a length in tokens, epochs or FLOPs comes to."""

import math
from itertools import pairwise

from training.settings.run import Settings
from training.settings.train import Train


def batch_size_at(train: Train, step: int) -> int:
    return next((size for done, size in reversed(train.batch_changes) if done < step), train.first_batch_size)


def sequences_between(train: Train, after: int, last: int) -> int:
    """In the steps from `after` + 1 to `last`."""
    borders = [after, *(done for done, _ in train.batch_changes if after < done < last), last]
    return sum((end - begin) * batch_size_at(train, end) for begin, end in pairwise(borders))


def step_after(train: Train, start: int, sequences: int) -> int:
    """The first step by which this many sequences have been trained on since step `start`."""
    for done, _ in train.batch_changes:
        if done > start and (taken := sequences_between(train, start, done)) < sequences:
            start, sequences = done, sequences - taken
    return start + max(1, -(-sequences // batch_size_at(train, start + 1)))


def last_step(settings: Settings, start: int, steps_per_epoch: int | None, model: dict[str, int] | None = None) -> int:
    """The first limit reached. All but `steps` count from `start`, the step taken over from another run."""
    train, data = settings.train, settings.data
    limits, budgets = [train.steps], [train.tokens or 0.0]
    if model and train.tokens_per_parameter:
        budgets.append(train.tokens_per_parameter * model["parameters"])
    if model and train.flops:
        budgets.append(train.flops / model["flops_per_token"] / data.sample.rows)
    limits += [step_after(train, start, math.ceil(tokens / data.sequence_length)) for tokens in budgets if tokens]
    if train.epochs and steps_per_epoch and train.batch_changes:
        limits.append(step_after(train, start, round(train.epochs * steps_per_epoch * train.first_batch_size)))
    elif train.epochs and steps_per_epoch:
        limits.append(start + max(1, round(train.epochs * steps_per_epoch)))
    return min(filter(None, limits))
