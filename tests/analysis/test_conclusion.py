"""The report's headline, and the comparison of experiments."""

import csv
import shutil

import numpy as np
import pytest
from scipy import stats

from analysis.candidates import Candidate
from analysis.conclusion import conclude
from analysis.results import read_experiment
from tests.analysis.made_up_results import change_manifest, write_experiment, write_result
from training.cli import main


def write_sweep(results, losses):
    """For each rate, its seeds' final losses. A word stands for a run in that state, with the lowest loss of all."""
    names = []
    for lr, seeds in losses.items():
        for seed, loss in enumerate(seeds):
            names.append(f"lr={lr},seed={seed}")
            state, value = (loss, 0.1) if isinstance(loss, str) else ("finished", loss)
            write_result(results, names[-1], value, state=state, config={"seed": seed, "optimizer": {"lr": lr}})
    write_experiment(results, names, ("optimizer.lr", "seed"))


def verdict(results):
    found = conclude(read_experiment(results))
    return " ".join([found.headline, *found.remarks])


def test_intervals_and_tests_are_those_of_scipy():
    random, outcomes = np.random.default_rng(0), set()
    for _ in range(100):
        samples = [random.normal(mean, random.uniform(0.1, 1), random.integers(2, 7)) for mean in (3, 4)]
        a, b = (Candidate("", [], list(sample)) for sample in samples)
        assert a.interval == pytest.approx(tuple(stats.ttest_1samp(a.losses, 0).confidence_interval()))
        is_below = stats.ttest_ind(a.losses, b.losses, equal_var=False).pvalue < 0.05 and a.mean < b.mean
        assert a.is_clearly_better_than(b) == is_below
        outcomes.add(bool(is_below))
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    ("losses", "said", "not_said"),
    [
        (  # The luckiest single run is not in the best setting.
            {1: [2.0, 4.4], 2: [3.0, 3.1], 3: [5.0, 5.1]},
            [
                "lr=2 has the lowest validation loss: 3.0500, the mean of 2 seeds (95% interval 2.4147 to 3.6853).",
                "0.1500 over lr=1 is within the noise",
            ],
            ["edge", "lr=3"],
        ),
        ({1: [4, 4.01], 2: [3, 3.01]}, ["larger than the noise", "2, lies at the edge", "a higher"], ["within"]),
        ({1: [3, 3], 2: [4, 4]}, ["larger than the noise", "a lower value"], []),
        ({0: [3], 1: [4]}, ["from one seed", "may be luck"], ["interval", "edge", "larger than"]),
        ({1: [4, 4.1], 2: [3, 3.1], 3: [1, "diverged"]}, ["lr=2 has", "diverged or blew up: lr=3"], ["edge"]),
        ({1: [3, "diverged"], 2: ["diverged"]}, ["lr=1 is the only", "too good for lr=1"], []),
        (
            {1: ["halved"], 2: [3], 3: ["halved"]},
            ["lr=2 is the only", "ranked: lr=1, lr=3"],
            ["edge", "may change"],
        ),
        ({1: [4], 2: [3, "running"], 3: ["failed"]}, ["3.0000, from one seed", "no final loss for 2 runs"], []),
        ({1: ["running"], 2: ["diverged"]}, ["no best setting"], []),
        ({1: [3, 4]}, ["The validation loss is 3.5000, the mean of 2 seeds"], ["lowest", "lead"]),
        ({1: [3], 2: [3], 3: [4]}, ["lr=1 shares the lowest", "that of lr=2", "1.0000 over lr=3"], ["edge"]),
    ],
)
def test_the_headline(tmp_path, losses, said, not_said):
    write_sweep(tmp_path, losses)
    text = verdict(tmp_path)
    assert [words for words in said + not_said if words in text] == said, text


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"fingerprints": {"tokenizer": "other", "data": {"web": "c3" * 8}}}, "tokenizer"),
        ({"fingerprints": {"tokenizer": "b2" * 8, "data": {"web": "other"}}}, "data that the loss is measured on"),
        ({"config": {"objective": {"name": "dpo", "beta": 0.1}}}, "objective"),
    ],
)
def test_losses_that_cannot_be_compared_have_no_single_winner(tmp_path, change, cause):
    write_sweep(tmp_path, {1: [4], 2: [3], 3: [1]})
    change_manifest(tmp_path / "runs/lr=3,seed=0", **change)
    text = verdict(tmp_path)
    assert text.startswith(f"There is no single best setting, because the runs differ in the {cause}.")
    assert "lr=2 has a lower validation loss than lr=1" in text


def add_final_metrics(folder, **metrics):
    with (folder / "evaluations.csv").open("a") as table:
        table.writelines(f"10,validation,web,{metric},{value}\n" for metric, value in metrics.items())


@pytest.mark.parametrize("objective", [{"name": "cross_entropy", "z_loss": 0.01}, {"name": "distill", "weight": 0.5}])
def test_different_objectives_are_ranked_by_their_cross_entropy(tmp_path, objective):
    write_result(tmp_path, "plain", 3, config={"objective": {"name": "cross_entropy", "z_loss": 0.0}})
    add_final_metrics(write_result(tmp_path, "other", 3.4, config={"objective": objective}), cross_entropy=2.9)
    write_experiment(tmp_path, ["plain", "other"])
    assert verdict(tmp_path).startswith("other has the lowest validation cross-entropy: 2.9000")


def test_averaged_weights_have_a_winner_of_their_own(tmp_path):
    for decay, loss in {0.9: 2.9, 0.99: 2.8}.items():
        add_final_metrics(write_result(tmp_path, f"ema={decay}", 3, config={"train": {"ema": decay}}), ema_loss=loss)
    write_experiment(tmp_path, ["ema=0.9", "ema=0.99"], ("train.ema",))
    assert "(train.ema), ema=0.99 does best: 2.8000" in verdict(tmp_path)


@pytest.mark.parametrize(("key", "said"), [("from", "the mean of 2 seeds"), ("model", "a,seed=1 has the lowest")])
def test_a_seed_in_a_value_makes_a_repeat_only_under_from(tmp_path, key, said):
    for seed in (1, 2):
        origin = {"run": f"base,seed={seed}", "load": "weights"}
        write_result(tmp_path, f"a,seed={seed}", seed, config={"seed": seed, key: origin})
    write_experiment(tmp_path, ["a,seed=1", "a,seed=2"])
    assert said in verdict(tmp_path)


def test_a_costlier_winner_and_a_missing_validation_are_pointed_out(tmp_path):
    for steps, offset in {10: 1, 30: 0}.items():
        folder = write_result(tmp_path, f"s{steps}", 3, steps=steps, offset=offset, config={"train": {"steps": steps}})
        (folder / "evaluations.csv").unlink()
    write_experiment(tmp_path, ["s10", "s30"], ("train.steps",))
    text = verdict(tmp_path)
    assert text.startswith("s30 has the lowest training loss") and "edge" not in text
    assert "3.0 times the FLOPs of s10" in text and "Nothing was validated" in text


@pytest.mark.slow
def test_experiments_are_compared_by_name_or_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_sweep(tmp_path / "results/old", {1: [4.0, 4.1]})
    write_sweep(tmp_path / "copied/new", {1: [3.0, 3.1]})  # the same settings, as after a change of the code
    for table in tmp_path.glob("*/*/runs/*/metrics.csv"):  # fewer figures to draw
        table.write_text("step,loss,tokens_seen\n10,3,100\n")
    main(["report", "old", "copied/new"])
    output = tmp_path / "results/old-vs-new"
    assert capsys.readouterr().out == "Report: results/old-vs-new/report.html\n"
    page = (output / "report.html").read_text()
    assert "new/lr=1 has the lowest validation loss: 3.0500" in page and "1.0000 over old/lr=1" in page
    assert 'href="../../copied/new/runs/lr%3D1%2Cseed%3D0/metrics.csv"' in page
    rows = list(csv.DictReader((output / "summary.csv").read_text().splitlines()))
    assert [row["run"] for row in rows] == [f"{name}/lr=1,seed={seed}" for name in ("old", "new") for seed in (0, 1)]
    assert "old/lr=1" in (output / "plots/seeds.svg").read_text()

    shutil.copytree("results/old", "results/torn")
    (tmp_path / "results/torn/runs/lr=1,seed=1/manifest.json").write_text("{")
    for words, message in {
        "old": "two experiments or more",
        "old results/old": "same experiment twice",
        "old olf": "olf: there are no results.*old, torn",
        "old torn": "seed=1/manifest.json is damaged",
        "old copied/new -o results/old": "results/old is taken",
        "old copied/new --config seed=1": "takes no --configfile or --config",
    }.items():
        with pytest.raises(SystemExit, match=message):
            main(["report", *words.split()])
