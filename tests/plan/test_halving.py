"""Halving, and targets that name one run.

The first test is real from end to end. In the others the planner and the store are real, and training and evaluation
are stand-ins that take milliseconds.
"""

import contextlib
import csv
import json
import math
import os
import random
import re
import statistics
import sys

import pytest

from benchmarks.made_up_runs import train
from tests.support.lab import REPOSITORY, wait_until, write_documents
from tests.support.studies import WSD, steps_executed
from training.errors import UserError
from training.launch.actions import FrozenAction
from training.plan.actions import PREPARATION
from training.plan.staleness import stale_reasons
from training.results.files import publish_alone
from training.results.status import run_status
from training.settings.halving import Halving
from training.store.files import write_checked_json
from training.store.retention import prune
from training.store.run.inventory import Inventory

RATES = {"sweep": {"optimizer.lr": [0.1, 0.2, 0.3, 0.4]}, "halving": {"at_steps": [3, 6]}}


@pytest.mark.slow
def test_a_killed_study_ends_with_the_winner_as_trained_alone_and_a_rule_of_ones_own_gets_it(new_lab, finished_lab):
    lab = new_lab({"sweep": {"optimizer.lr": [1e-4, 0.01]}, "halving": {"at_steps": [5]}, "evaluation.inline": True})
    [rule] = re.findall(r"(rule archive:.*?\n)\n", (REPOSITORY / "docs/ideas.md").read_text(), re.DOTALL)
    with (lab.folder / "workflow/Snakefile").open("a") as snakefile:
        snakefile.write("\n" + rule.replace("results/demo", "results/tiny"))
    lab.run(PREPARATION)
    call = lab.start_snakemake()
    wait_until(lambda: list(lab.store.glob("runs/*/*/jobs/*/attempts/*")), "a training job")
    os.killpg(call.pid, 9)
    call.wait()

    archive = lab.folder / "archives/lr=0.01.tar.gz"
    output = lab.snakemake(str(archive.relative_to(lab.folder)))
    assert re.search(r"^lr=0.0001 +halved +5 +12 ", output, re.MULTILINE)
    assert lab.outcome("lr=0.01") == finished_lab.outcome()
    assert steps_executed(lab) == 5 + 12
    with (lab.results / "summary.csv").open() as file:
        assert [row["state"] for row in csv.DictReader(file)] == ["halved", "finished"]
    assert [row["step"] for row in lab.table("metrics.csv", "lr=0.0001")] == list("12345")
    assert "place 2 of 2" in lab.manifest("lr=0.0001")["message"]
    assert lab.stale() == []
    with contextlib.chdir(lab.folder):  # Snakemake may write the model's folder before the report, or after it
        planner = lab.planner()
        planner.freeze(plan := planner.plan(), sys.executable)
        publish_alone(**plan.publication.of_run("lr=0.01", "publish_model").arguments)
    assert lab.stale() == []

    # The model stays what it was.
    made = archive.stat().st_mtime_ns
    (lab.folder / "train.jsonl").touch()
    (lab.results / "runs/lr=0.0001/metrics.csv").unlink()
    lab.snakemake(targets=("results/tiny/runs/lr=0.0001/", str(archive.relative_to(lab.folder))))
    assert archive.stat().st_mtime_ns == made
    assert len(lab.table("metrics.csv", "lr=0.0001")) == 5

    # To another experiment the model is a plain folder, which not even --forceall makes anew.
    planned = lab.snakemake("-n", "--forceall", "--config", "name=other", targets=(f"archives/{archive.name}",))
    assert re.search(r"^archive +1\ntotal +1$", planned, re.MULTILINE)


@pytest.fixture
def study(copied_lab):
    def make(changes):
        lab = copied_lab("prepared lab", {}, lambda lab: lab.run(PREPARATION))
        lab.set(changes)
        lab.trained = 0
        return lab

    return make


def by_rate(spec, step):
    return spec.settings.optimizer.lr


def work(lab, loss=by_rate, only=(), jobs=math.inf):
    """Does what the plans ask, or ends after so many training jobs. Returns each run's state and step."""
    with contextlib.chdir(lab.folder):
        planner = lab.planner()
        while True:
            planner.freeze(plan := planner.plan(only), sys.executable)
            specs = {spec.name: spec for spec in plan.specs}
            for action in plan.actions:
                spec = action.spec and specs[action.spec.name]
                if action.stage == "train" and (done := spec.trajectory.resume_step()) < action.arguments["step"]:
                    if (jobs := jobs - 1) < 0:
                        return None
                    *_, last = train(spec.claim, 1, 10**6, spec.goal, spec.resumable_origin())
                    lab.trained += last.step - done
                elif action.stage == "evaluate":
                    for step in action.arguments["steps"]:
                        result = Inventory(spec).kept(step).result(spec.evaluation_keys["validation"])
                        write_checked_json(result, {"loss": loss(spec, step), "rows": []})
                    prune(spec.claim)
                elif action.stage in (*PREPARATION, "halve"):
                    FrozenAction.read(planner.frozen(action).file).carry_out()
            if plan.is_final:
                return {row["run"]: (row["state"], row["step"]) for row in map(run_status, planner.current_runs())}


def reached(states):
    return [step for _, step in states.values()]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_the_best_means_go_on_whatever_the_order_and_the_interruptions(study, seed):
    chance, rates = random.Random(seed), [0.1, 0.2, 0.3, 0.4, 0.5]
    losses = {(lr, each, step): chance.random() for lr in rates for each in (1, 2) for step in (3, 6, 12)}
    expected, left = {}, rates
    for step, places in ((3, 3), (6, 2)):
        expected |= dict.fromkeys(left, ("halved", step))
        left = sorted(left, key=lambda lr: statistics.mean(losses[lr, each, step] for each in (1, 2)))[:places]
    expected |= dict.fromkeys(left, ("finished", 12))

    lab, states = study({"halving": {"at_steps": [3, 6]}}), None
    while states is None:
        lab.set({"sweep": {"optimizer.lr": chance.sample(rates, 5), "seed": chance.sample([1, 2], 2)}})
        states = work(lab, lambda spec, step: losses[by_rate(spec, step), spec.settings.seed, step], jobs=7)
    assert states == {f"lr={lr},seed={each}": expected[lr] for lr in rates for each in (1, 2)}
    assert lab.trained == sum(reached(states))


def test_a_stopped_run_outlasts_gc_and_goes_on_when_it_is_wanted(study):
    lab = study(RATES | {"checkpoint": {"keep_last": 1, "final_optimizer": False}})
    assert reached(work(lab)) == [12, 6, 3, 3]
    assert lab.samerun("gc", "--delete") == 0
    lab.set({"evaluation.samples": 5})  # all are compared anew, and here the order turns round
    assert reached(work(lab, lambda spec, step: -by_rate(spec, step))) == [12, 6, 6, 12]
    assert lab.samerun("gc", "--delete") == 0
    lab.set({"halving": None})
    assert reached(work(lab)) == [12] * 4
    assert lab.trained == 4 * 12


def test_a_newcomer_displaces_a_run_that_keeps_its_steps(study, capsys):
    lab = study(RATES)
    work(lab)
    assert "halving at step 3: 2 of 4 runs go on: lr=0.1  lr=0.2\n" in capsys.readouterr().err
    lab.set({"sweep": {"optimizer.lr": [0.01, 0.02, 0.1, 0.2]}})
    assert list(work(lab).values()) == [("finished", 12), ("halved", 6), ("finished", 12), ("halved", 6)]
    assert "at step 3" in lab.spec("lr=0.2").halved


def test_runs_on_one_trunk_tie_and_train_it_once(study):
    sweep = {"optimizer.lr": [0.1, 0.2], "train.steps": [50, 60]}
    lab = study(WSD | {"sweep": sweep, "halving": {"at_steps": [10], "keep": 0.25}})
    assert reached(work(lab)) == [50, 60, 10, 10]
    assert lab.trained == 60 + 20 + 10


def test_a_seed_without_a_finite_loss_puts_its_setting_last(study):
    lab = study({"sweep": {"optimizer.lr": [0.1, 0.2], "seed": [1, 2]}, "halving": {"at_steps": [3]}})
    states = work(lab, lambda spec, step: None if spec.name == "lr=0.1,seed=2" else by_rate(spec, step))
    assert reached(states) == [3, 3, 12, 12]
    assert "1 of its 2 seeds had no finite loss" in lab.spec("lr=0.1,seed=1").halved


@pytest.mark.parametrize(("step", "states"), [(2, ["diverged", "finished"]), (4, ["diverged", "halved"])])
def test_a_divergence_counts_only_if_it_came_before_the_comparison(study, step, states):
    lab = study({"sweep": {"optimizer.lr": [0.1, 0.2]}, "halving": {"at_steps": [3]}})
    if step > 3:
        work(lab, jobs=2)
    *_, last = train(lab.spec("lr=0.1").claim, 1, 10**6, step)
    write_checked_json(last.folder / "record.json", last.record.model_dump() | {"diverged": True})
    assert [state for state, _ in work(lab).values()] == states


def test_a_baseline_stays_out_and_a_later_stage_follows_its_parent(study):
    runs = {"base": {}, "cool": {"from": {"run": "base", "step": 8}}, "plain": {"halving": None, "seed": 1}}
    lab = study({"runs": runs, "sweep": {"optimizer.lr": [0.1, 0.2]}, "halving": {"at_steps": [3]}})
    halved = {name for name, (state, _) in work(lab).items() if state != "finished"}
    assert halved == {"base,lr=0.2", "cool,lr=0.2"}
    assert "base,lr=0.2, was stopped" in lab.spec("cool,lr=0.2").halved


def test_lengths_that_the_check_counts_and_a_contest_for_each_sequence_length(study):
    sweep = {"data.sequence_length": [16, 32], "optimizer.lr": [0.1, 0.2]}
    halving = {"at_steps": [3], "within": ["data.sequence_length"]}
    lab = study({"sweep": sweep, "halving": halving, "train.steps": None, "train.epochs": 1})
    assert [state for state, _ in work(lab).values()] == ["finished", "halved"] * 2
    lab.set({"halving.at_steps": [30]})
    with pytest.raises(UserError, match=r"halving.at_steps: run sequence_length=32,lr=0.1 trains steps 1 to 2\d,"):
        lab.stale()


def test_preparing_and_looking_stop_at_the_first_comparison(study, capsys):
    lab = study(RATES)
    plan = lab.run(PREPARATION)
    assert {action.arguments["step"] for action in plan.actions if action.stage == "train"} == {3}
    assert stale_reasons("lr=0.1", None, plan, lab.results)[:2] == [
        "steps 1 to 3 are still to train",
        "the rest is known only after this: compare 4 runs at step 3",
    ]
    work(lab, jobs=1)
    capsys.readouterr()
    lab.samerun("status", "--json")
    first = json.loads(capsys.readouterr().out)[0]
    assert (first["state"], first["message"]) == ("pending", "It waits at step 3 for a halving.")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"halving.at_steps": [6, 3]}, "halving.at_steps: .*above the one before"),
        ({"halving.at_steps": [12]}, "halving.at_steps: run lr=0.1 trains steps 1 to 12"),
        ({"halving.within": ["model.width"]}, "halving.within: no run has a setting model.width"),
        ({"data.validation": []}, "halving: .* needs data.validation or data.holdout"),
        ({"rollback": {}}, "halving: .* cannot have `rollback` too"),
        ({"runs": {"a": {}, "b": {"halving.keep": 0.2}}}, "halving: runs a,lr=0.1 and b,lr=0.1 have different ones"),
        ({"runs": {"a": {}, "b": {"data.sequence_length": 8}}}, "differ in data.sequence_length"),
        ({"runs": {"a": {}, "b": {"data.sources.held.path": "other.jsonl"}}}, "differ in data.validation"),
        ({"runs": {"a": {}, "b": {"evaluation.samples": 2}}}, "differ in evaluation.samples"),
    ],
)
def test_what_cannot_work_is_refused_by_key(study, changes, message):
    lab = study(RATES | changes)
    write_documents(lab.folder / "other.jsonl", 20, seed=3)
    with pytest.raises(UserError, match=message):
        lab.run(())


def test_a_step_that_has_passed_unevaluated_is_refused(study):
    lab = study({"sweep": RATES["sweep"]})
    work(lab, jobs=1)
    lab.set(RATES | {"checkpoint.restore_hours": 0})
    with pytest.raises(UserError, match=r"halving.at_steps: run lr=0.1 has passed step 3 without this evaluation"):
        work(lab)


@pytest.mark.slow
def test_a_step_that_has_passed_unevaluated_is_replayed_within_the_budget(finished_lab):
    lab = finished_lab
    lab.set({"runs": {"main": {}, "slow": {"optimizer.lr": 1e-5}}, "halving": {"at_steps": [3]}})
    lab.run_to_results()
    assert [(lab.manifest(run)["state"], lab.manifest(run)["step"]) for run in ("main", "slow")] == [
        ("finished", 12),
        ("halved", 3),
    ]


def test_a_halving_that_stops_nothing_gets_a_warning(study):
    [notice] = study({"sweep": {"seed": [1, 2]}, "halving": {"at_steps": [3]}}).run(()).notices
    assert "compared with nothing" in notice


def test_batch_sizes_are_compared_only_where_the_larger_is_not_further_along(study):
    lab = study({"sweep": {"train.global_batch_size": [6, 12]}, "halving": {"at_steps": [3]}})
    assert not lab.run(()).notices
    lab.set({"train.steps": None, "train.tokens": 72 * 16, "data.sequence_length": 16})
    with pytest.raises(UserError, match="by step 3, the runs have trained on 18 to 36 samples"):
        lab.run(())


def test_the_share_is_rounded_up_exactly():
    assert [Halving(at_steps=[1], keep=0.28).places(count) for count in (1, 25, 26)] == [1, 7, 8]


def test_one_run_trains_only_its_own_steps_and_leaves_the_trunk_for_the_others(study):
    runs = {"short": {"train.steps": 50}, "long": {"train.steps": 90}, "other": {"seed": 1, "train.steps": 50}}
    lab = study(WSD | {"runs": runs | {"later": {"from": {"run": "other", "step": 20}}}})
    work(lab, only=["short"])
    assert lab.trained == 50
    assert lab.samerun("gc", "--delete") == 0
    assert work(lab, only=["later"])["other"][1] == 20
    assert lab.trained == 50 + 50
    work(lab)
    assert lab.trained == 50 + 50 + (90 - 30) + (50 - 20)


def test_one_run_of_a_halving_takes_its_rivals_only_as_far_as_it_needs_them(study):
    lab = study(RATES)
    assert reached(work(lab, only=["lr=0.4"])) == [3, 3, 3, 3]
    assert reached(work(lab, only=["lr=0.2"])) == [6, 6, 3, 3]


def test_each_run_that_begins_from_scratch_commits_the_step_0_that_is_evaluated(study):
    lab = study(WSD | {"sweep": {"optimizer.lr": [0.1, 0.2], "train.steps": [50, 60]}, "evaluation.at_start": True})
    plan = lab.run(())
    assert {spec.name for spec in plan.specs if 0 in spec.weights_at} == {"lr=0.1,steps=60", "lr=0.2,steps=60"}
    assert [action.arguments["steps"] for action in plan.actions if action.stage == "evaluate"].count([0]) == 1
