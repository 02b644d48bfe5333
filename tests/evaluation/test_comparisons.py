"""The figure that ranks points the right way: per byte where tokenizers differ, on unseen text, each source alike."""

import csv
import json
import random

import pytest

from tests.data.support import write_jsonl
from training.data.batches.corpus import Corpus
from training.evaluation.scores.sets import evaluation_sets, read_seen
from training.plan.actions import PREPARATION

WORDS = [f"{start}{end}" for start in ("river", "moon", "bread", "queen", "paint") for end in ("s", "ing", "ed", "ful")]


def texts(count, seed, words=WORDS):
    pick = random.Random(seed)
    return [" ".join(pick.choices(words, k=30)) for _ in range(count)]


def figures(lab, run="main"):
    return {
        (int(row["step"]), row["source"], row["metric"]): float(row["value"])
        for row in lab.table("evaluations.csv", run)
    }


def summary(lab):
    with (lab.results / "summary.csv").open() as file:
        return {row["run"]: row for row in csv.DictReader(file)}


@pytest.mark.slow
def test_runs_with_different_tokenizers_are_halved_and_ranked_by_bits_per_byte(new_lab):
    runs = {"bytes": {"tokenizer.train.vocab_size": 257}, "words": {"tokenizer.train.vocab_size": 400}}
    lab = new_lab({"runs": runs, "train.steps": 30, "evaluation": {"inline": True, "every_steps": 20}})
    write_jsonl(lab.folder / "train.jsonl", texts(200, 1))
    write_jsonl(lab.folder / "held.jsonl", texts(10, 2))
    lab.run()
    rows = summary(lab)
    assert float(rows["bytes"]["final_validation_loss"]) < float(rows["words"]["final_validation_loss"])
    assert float(rows["bytes"]["bits_per_byte"]) > float(rows["words"]["bits_per_byte"])
    assert "words has the lowest validation loss in bits per byte" in (lab.results / "report.html").read_text()
    lab.set({"halving": {"at_steps": [20], "keep": 0.5}, "train.steps": 40})
    assert {run.spec.name: bool(run.spec.halved) for run in map(lab.stored, runs)} == {
        "bytes": True,
        "words": False,
    }


def test_a_holdout_has_no_near_copy_of_a_training_document(new_lab, capsys):
    lab = new_lab({"data.validation": [], "data.mixture": ["text"], "data.holdout": 0.3})
    twins = [text + ending for text in texts(30, 1) for ending in ("", " The end.")]
    write_jsonl(lab.folder / "train.jsonl", twins + texts(30, 2))
    lab.run(PREPARATION)
    spec = lab.spec()
    whole, clean = (
        evaluation_sets(spec.data, "validation", None, seen)["text"].corpus
        for seen in (None, read_seen(spec.check, "validation"))
    )

    def beginnings(corpus):
        return [
            tuple(shard.file.tokens.read(start, start + 20))
            for shard, start, _ in map(corpus.document, range(corpus.documents))
        ]

    trained = set(beginnings(Corpus(spec.data.sources["text"], 0.3)))
    assert beginnings(clean) == [each for each in beginnings(whole) if each not in trained] != beginnings(whole)
    assert "warning" not in capsys.readouterr().err


@pytest.mark.slow
def test_sources_count_equally_on_what_training_has_not_seen_and_an_added_one_takes_no_curve_away(new_lab):
    lab = new_lab({"evaluation": {"inline": True, "every_steps": 4}, "checkpoint": {"keep_last": 1}})
    write_jsonl(lab.folder / "train.jsonl", texts(200, 1))
    write_jsonl(lab.folder / "held.jsonl", texts(3, 1) + texts(20, 2))
    write_jsonl(lab.folder / "fresh.jsonl", texts(20, 2))
    write_jsonl(lab.folder / "small.jsonl", texts(2, 3, ["zebra", "xylophone"]))
    lab.run_to_results()
    before = figures(lab)
    added = {"data.sources.fresh": {"path": "fresh.jsonl"}, "data.sources.small": {"path": "small.jsonl"}}
    lab.set(added | {"data.validation": ["held", "fresh", "small"]})
    lab.run()
    after = figures(lab)
    assert before.items() <= after.items() and {step for step, *_ in before} == {4, 8, 12}
    assert after[12, "held", "unseen_loss"] == after[12, "fresh", "loss"] != after[12, "held", "loss"]
    mean, row = (2 * after[12, "fresh", "loss"] + after[12, "small", "loss"]) / 3, summary(lab)["main"]
    assert float(row["final_validation_loss"]) == float(row["best_validation_loss"]) == pytest.approx(mean)
    assert float(row["validation_loss.small"]) == after[12, "small", "loss"]
    means = {step: (2 * after[step, "fresh", "loss"] + after[step, "small", "loss"]) / 3 for step in (4, 8, 12)}
    assert lab.stored().validation_losses == pytest.approx(means)
    lab.run()
    assert figures(lab) == after


@pytest.mark.slow
def test_the_best_step_of_an_averaged_export_goes_by_the_average(new_lab):
    changes = {"train.ema": 0.9, "export": {"ema": True, "which": "best"}, "optimizer.lr": 0.5}
    lab = new_lab(changes | {"evaluation": {"inline": True, "every_steps": 1, "samples": 9}})
    lab.run_to_results()
    raw, averaged = (
        {step: value for (step, _, metric), value in figures(lab).items() if metric == name}
        for name in ("loss", "ema_loss")
    )
    exported = json.loads((lab.results / "runs/main/model/samerun.json").read_text())["step"]
    assert exported == min(averaged, key=averaged.get) != min(raw, key=raw.get)
