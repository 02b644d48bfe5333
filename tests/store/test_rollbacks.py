"""What rollbacks decide and keep. The planner and the store are the real ones; training is a stand-in."""

import os
import random
import shutil
from pathlib import Path

import pytest

from benchmarks import made_up_runs
from training.engine.loop.rollback import RecentLosses, roll_back
from training.engine.loop.schedule import batch_number, samples_of_step
from training.launch.restarts import may_start
from training.plan import code
from training.results.files import result_tables
from training.results.shortfalls import remarks
from training.settings.data import Data
from training.settings.rollback import Rollback
from training.settings.train import Train
from training.store.eras import Segment
from training.store.retention import prune
from training.store.trajectory import Trajectory

RULES = {"patience_steps": 3, "margin_steps": 2, "window_steps": 5}  # goes back 5 steps, and skips 7 batches
NOISE = random.Random(0)


@pytest.mark.parametrize(
    ("losses", "detected_at"),
    [
        ([3] * 30 + [3.3] * 10, 40),
        ([3] * 30 + [9] * 9 + [3] * 30, None),
        ([3] * 30 + [3.15] * 30, None),
        ([2.5, 3.5] * 15 + [4] * 30, None),
        ([2.5, 3.5] * 15 + [7] * 30, 40),
        ([10 - step / 10 for step in range(30)] + [9] * 30, 40),
        ([3] * 4 + [9] * 9, None),
        ([NOISE.gauss(2, 0.5) for _ in range(20_000)], None),
    ],
    ids=["lasts", "recovers", "small", "in the noise", "above the noise", "while falling", "too early", "only noise"],
)
def test_what_is_a_spike(losses, detected_at):
    recent, spikes = RecentLosses(Rollback()), []
    for step, loss in enumerate(losses, 1):
        recent.add(step, loss)
        spikes += [step] * recent.has_spiked
    assert min(spikes, default=None) == detected_at


def test_a_rollback_keeps_the_steps_before_and_no_sample_after_them():
    chance = random.Random(0)
    for _ in range(300):
        ramp = {0: 2, chance.randrange(1, 30): 4, chance.randrange(30, 60): 12} if chance.random() < 0.5 else None
        train = Train(steps=80, global_batch_size=12, batch_ramp=ramp)
        written = [(first, first + chance.randrange(4)) for first in chance.sample(range(1, 70), chance.randrange(5))]
        data = Data(sources={"text": {"path": "text"}}, skip_steps=written)
        way = Trajectory(
            lineage=Path(),
            steps=80,
            schedule=(Segment(0, "constant", (1.0,)),),
            skips=tuple(data.skipped()),
            batch_changes=train.batch_changes,
            rollback=Rollback(**RULES),
        )
        planned = way.planned_name(80)
        for _ in range(3):
            detected_at = (way.rollbacks[-1].back_to if way.rollbacks else 0) + chance.randrange(1, 20)
            left, way = way, roll_back(way, train, detected_at)
            note = way.rollbacks[-1]
            assert way.name(note.back_to) == left.name(note.back_to)
            assert way.name(note.back_to + 1) != left.name(note.back_to + 1)
            assert samples_of_step(way, train, note.back_to + 1).start >= samples_of_step(left, train, detected_at).stop
            written.append(note.skipped)
            assert list(way.skips) == data.model_copy(update={"skip_steps": written}).skipped()
            assert (way.planned_name(80), way.abandoned()[-1][0]) == (planned, left)


@pytest.fixture
def poisoned(new_lab, monkeypatch):
    """Makes a lab whose loss is high in the given batches."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    source = {name: text for name, text in code.read_source().items() if name.endswith(".json")}
    monkeypatch.setattr(code, "read_source", source.copy)

    def make(batches, changes=None):
        monkeypatch.setattr(
            made_up_runs, "loss_at", lambda way, step, *_: "9" if batch_number(way, step) in batches else "3"
        )
        lab = new_lab({"rollback": RULES, "train.steps": 40, "data.validation": [], "checkpoint": {"keep_last": 1}})
        lab.set(changes or {})
        lab.run(())
        return lab

    return make


def train(lab, run="main", every=2, until=None):
    """The stand-in sees no spike: it trains on, as a run without `rollback` would."""
    [spec] = [spec for spec in lab.run(()).specs if spec.name == run]
    list(made_up_runs.train(spec.claim, 1, every, until))
    return spec


def decisions(spec):
    return [(note.detected_at, note.back_to, note.skipped) for note in spec.trajectory.rollbacks]


@pytest.mark.parametrize("every", [3, 40])
def test_decisions_follow_from_the_stored_losses_up_to_the_limit(poisoned, every):
    lab = poisoned(range(20, 36), {"rollback.max_times": 2})
    for _ in range(3):
        train(lab, every=every)
    assert decisions(lab.spec()) == [(22, 17, (18, 24)), (20, 17, (25, 31))]
    assert lab.stored().is_trained
    assert "spiked again at step 20" in remarks(lab.stored())[0]

    lab.set({"rollback.max_times": 3})
    assert decisions(train(lab, every=every))[2:] == [(20, 17, (32, 38))]
    assert (lab.stored().is_trained, remarks(lab.stored())) == (True, [])
    assert lab.samerun("gc", "--delete") == 0
    abandoned = result_tables(lab.stored())["abandoned.csv"].splitlines()[1:]
    assert [line[:2] + line[-2:] for line in abandoned] == [
        f"{step},{number}" for number, last in enumerate((22, 20, 20), 1) for step in range(18, last + 1)
    ]


def test_a_checkpoint_to_go_back_to_is_always_kept(poisoned):
    spec = poisoned(()).run(()).specs[0]
    for saved in made_up_runs.train(spec.claim, 1, every=1):
        kept = [each.step for each in spec.trajectory.stored() if each.resumable]
        assert len(kept) <= 3
        assert saved.step <= 5 or saved.step - 10 <= kept[0] <= saved.step - 5


def test_only_runs_that_see_the_spike_follow_its_rollback(poisoned):
    runs = {
        "main": {},
        "longer": {"train.steps": 50},
        "shorter": {"train.steps": 21},
        "child": {"from": {"run": "main", "step": 18}, "optimizer.lr": 0.02},
        "earlier": {"from": {"run": "main", "step": 17}, "optimizer.lr": 0.02},
    }
    lab = poisoned(range(20, 23), {"runs": runs})
    before = {spec.name: spec for spec in lab.run(()).specs}
    train(lab, "longer", every=1, until=22)
    lab.spec("longer").trajectory.note_rollbacks()
    prune(before["longer"].claim)

    after = {name: spec.current() for name, spec in before.items()}
    assert [name for name, spec in after.items() if decisions(spec) == [(22, 17, (18, 24))]] == ["main", "longer"]
    assert {spec.name: (spec.job, spec.trajectory) for spec in lab.run(()).specs} == {
        name: (before[name].job, spec.trajectory) for name, spec in after.items()
    }
    assert lab.samerun("gc", "--delete") == 0
    assert after["child"].resumable_origin().step == 18
    assert "step 18 of run main, which a rollback at step 22 has abandoned" in remarks(lab.stored("child"))[0]
    assert remarks(lab.stored("earlier")) == []
    assert after["shorter"].trajectory.final().has("weights")
    assert not any(each.occupies("weights") for each in after["main"].claim.abandoned() if each.step == 22)


def test_a_run_without_rollback_does_not_wait_for_one_with_it(poisoned):
    lab = poisoned((), {"runs": {"main": {}, "plain": {"rollback": None}}})
    assert {action.spec.name for action in lab.stale() if action.stage == "train"} == {"main", "plain"}
    assert lab.spec().job != lab.spec("plain").job


def test_turning_it_on_leaves_a_healthy_run_as_it_is(poisoned):
    lab = poisoned((), {"rollback": None})
    final = train(lab).trajectory.final()
    lab.set({"rollback": RULES})
    assert lab.stored().final == final
    assert "train" not in {action.stage for action in lab.stale()}


def test_either_the_note_or_the_abandoned_losses_are_enough(poisoned):
    lab = poisoned(range(20, 23))
    train(lab, until=22)
    way = train(lab).trajectory
    way.settle()
    shutil.rmtree(way.lineage / "rollbacks")
    assert lab.spec().trajectory == way
    way.settle()
    (lab.spec().claim.abandoned()[-1].folder / "metrics.csv").unlink()
    assert lab.spec().trajectory == way
    assert "rollback 1 abandoned are lost" in remarks(lab.stored())[0]
    assert [lab.samerun("check"), lab.samerun("gc", "--delete"), lab.samerun("check")] == [1, 0, 0]
    assert lab.spec().trajectory == way


def test_going_back_counts_as_progress(poisoned):
    lab = poisoned(range(20, 23), {"resources.max_restarts": 1})
    spec = lab.run(()).specs[0]
    for step in (18, 19, 20):
        train(lab, until=step)
        spec.job.attempts()[-1].write_note("setup", step=step, rollbacks=0)
    train(lab, until=22)
    spec.job.attempts()[-1].write_note("setup", step=20, rollbacks=0)
    lab.spec().trajectory.note_rollbacks()
    assert may_start(spec)
