"""Learning rates, and the names that they give to checkpoints."""

import random
from pathlib import Path

import pytest

from training.engine.loop.schedule import batch_number, build_schedule, learning_rate
from training.settings.schedule import Schedule
from training.store.trajectory import Trajectory


def way(steps, peak, per_epoch=None, skips=(), **schedule):
    segments = build_schedule(Schedule(**schedule), peak, steps, per_epoch)
    return Trajectory(lineage=Path("lineage"), steps=steps, schedule=segments, skips=list(skips))


def test_wsd_and_linear():
    wsd = way(10, 1, name="wsd", warmup_steps=2, cooldown_steps=4, min_lr=0.2)
    assert [learning_rate(wsd, step) for step in range(1, 11)] == pytest.approx([0, 0.5, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4])
    linear = way(6, 1, name="linear", decay_until_step=4)
    assert [learning_rate(linear, step) for step in range(1, 7)] == [1, 0.75, 0.5, 0.25, 0, 0]


def test_runs_share_a_step_only_if_all_before_it_was_the_same():
    pick = random.Random(0).choice

    def some_way():
        shape = pick(
            [
                {"name": "constant"},
                {"name": "wsd", "cooldown_steps": pick([3, 5])},
                {"name": pick(["cosine", "linear"]), "decay_until_step": pick([None, 15])},
                {"name": "epoch_decay", "gamma": 0.5},
            ]
        )
        return way(pick([20, 30]), 1, 8, pick([[], [(9, 10)]]), warmup_steps=pick([0, 4]), **shape)

    for _ in range(500):
        one, other = some_way(), some_way()
        steps = range(1, min(one.steps, other.steps) + 1)
        differing = (
            step
            for step in steps
            if (learning_rate(one, step), batch_number(one, step))
            != (learning_rate(other, step), batch_number(other, step))
        )
        truth = next(differing, steps.stop) - 1
        # Formulas are compared, so a decay that starts at the other's value may part a step early.
        assert truth - 1 <= one.shared_steps(other) <= truth


def test_skipped_batches_are_left_out():
    assert [batch_number(way(6, 1, skips=[(2, 3), (5, 5)]), step) for step in range(1, 5)] == [1, 4, 6, 7]
