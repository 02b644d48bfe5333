"""Each document's loss against transformers on the export, and what `rank_by` decides."""

import json
import random
import shutil
from string import ascii_letters

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.data.support import write_jsonl
from tests.support.lab import sentences
from training.errors import UserError

pytestmark = pytest.mark.slow


def final(lab, run, source, metric="loss"):
    rows = [row for row in lab.table("evaluations.csv", run) if (row["source"], row["metric"]) == (source, metric)]
    return float(rows[-1]["value"])


def test_documents_add_up_to_the_loss_and_outlive_the_store(new_lab, capsys):
    examples = {"path": "qa.jsonl", "prompt": "{q}", "completion": " {a}"}
    runs = {"a": {}, "b": {"optimizer.lr": 0.03, "evaluation.inline": True, "resources.devices_per_node": 2}}
    lab = new_lab({"data.sources.qa": examples, "data.validation": ["held", "qa"], "runs": runs})
    lab.set({"evaluation.samples": None})
    write_jsonl(
        lab.folder / "held.jsonl", [{"text": f"{n} {text[: 10 + n]}"} for n, text in enumerate(sentences(20, 2))]
    )
    write_jsonl(lab.folder / "qa.jsonl", pairs := [{"q": f"={n}?", "a": f"the cat {n}"} for n in range(7)])
    lab.run()
    for run in runs:
        items, folder = lab.table("items.csv", run), lab.results / "runs" / run / "model"
        held = [(float(row["value"]), int(row["tokens"])) for row in items if row["source"] == "held"]
        mean = sum(loss * tokens for loss, tokens in held) / sum(tokens for _, tokens in held)
        assert len(held) >= 19 and mean == pytest.approx(final(lab, run, "held"))
        model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
        for pair, row in zip(pairs, [row for row in items if row["source"] == "qa"], strict=True):
            ids = torch.tensor([[*tokenizer.encode(f"{pair['q']} {pair['a']}"), tokenizer.eos_token_id]])
            labels = ids.clone()
            labels[0, : len(tokenizer.encode(pair["q"]))] = -100
            assert float(row["value"]) == pytest.approx(model(ids, labels=labels).loss.item(), rel=1e-5)
            assert row["text"] == f"'{pair['q']} {pair['a']}"

    capsys.readouterr()
    assert lab.samerun("diff", "a", "b", "--json") == 0
    for row in (paired := json.loads(capsys.readouterr().out)["paired"]):
        expected = final(lab, "b", row["source"]) - final(lab, "a", row["source"])
        assert row["low"] < row["difference"] == pytest.approx(expected, abs=1e-5) and expected < row["high"]
    assert len(paired) == 2 and 'id="paired"' in (lab.results / "report.html").read_text()
    assert lab.samerun("diff", "a", "b") == 0
    assert "not the seed" in capsys.readouterr().out

    before = lab.table("items.csv", "a")
    for results in lab.store.glob("runs/*/*/results"):
        shutil.rmtree(results)
    lab.run_to_results()
    assert lab.table("items.csv", "a") == before


def test_rank_by_decides_the_halving_the_export_and_the_headline(new_lab):
    """What teaches `held` makes the model worse at `odd`."""
    lab = new_lab({"data.sources.odd": {"path": "odd.jsonl"}, "data.validation": ["held", "odd"]})
    write_jsonl(lab.folder / "odd.jsonl", [{"text": "#$%&@" * 20 + str(number)} for number in range(5)])
    lab.set({"sweep": {"optimizer.lr": [0.001, 0.03]}, "halving": {"at_steps": [6]}, "export.which": "best"})
    lab.set({"evaluation.every_steps": 3, "evaluation.inline": True, "evaluation.rank_by": "odd/loss"})
    lab.run()
    assert [lab.manifest(run)["state"] for run in ("lr=0.001", "lr=0.03")] == ["finished", "halved"]
    losses = {
        int(row["step"]): float(row["value"])
        for row in lab.table("evaluations.csv", "lr=0.001")
        if (row["source"], row["metric"]) == ("odd", "loss")
    }
    assert lab.manifest("lr=0.001")["exported_step"] == min(losses, key=losses.get) < 12
    assert f"Its odd/loss is {losses[12]:.4f}" in (lab.results / "report.html").read_text()
    lab.set({"evaluation.rank_by": "held"})
    assert {action.spec.name for action in lab.stale() if action.stage == "train"} == {"lr=0.03"}
    lab.set({"evaluation.rank_by": "hold"})
    with pytest.raises(UserError, match=r"evaluation.rank_by: hold is not measured.* held, odd"):
        lab.planner()


@pytest.fixture
def unequal_lab(new_lab):
    """Only `filtered` is measured on the hard documents, which must not count against it."""
    filtered = {"data.sources.text.filter": {"field": "hard", "equals": False}}
    lab, pick = new_lab({"runs": {"raw": {}, "filtered": filtered}, "evaluation.samples": None}), random.Random(0)
    easy, hard = (
        [{"text": "".join(pick.choices(letters, k=60))} for _ in range(60)] for letters in ("abcdef ", ascii_letters)
    )
    write_jsonl(lab.folder / "held.jsonl", easy[:8] + hard[:8])
    write_jsonl(lab.folder / "train.jsonl", [each | {"hard": each in hard} for each in easy[8:] + hard])
    return lab


def test_runs_that_have_seen_other_documents_are_ranked_on_those_that_none_has(unequal_lab):
    (lab := unequal_lab).run()
    assert final(lab, "filtered", "held") > final(lab, "raw", "held", "unseen_loss")
    page = (lab.results / "report.html").read_text()
    assert "filtered has the lowest validation loss" in page and "ranked on those that none has" in page


def test_a_halving_goes_by_the_documents_that_none_has_seen(unequal_lab):
    (lab := unequal_lab).set({"halving": {"at_steps": [10]}})
    lab.run()
    own = {(row["step"], row["metric"]): float(row["value"]) for row in lab.table("evaluations.csv", "filtered")}
    assert own["10", "loss"] > final(lab, "raw", "held", "unseen_loss"), "each run's own figure would mislead"
    assert [lab.manifest(run)["state"] for run in ("raw", "filtered")] == ["halved", "finished"]
    page, figures = (lab.results / "report.html").read_text(), lab.manifest("filtered")["compared_by"]
    assert f"{figures['10']:.4f}, place 1 of 2" in page and figures["10"] < own["10", "loss"]
    assert not lab.stale()
    shutil.rmtree(lab.store / "checks")
    assert "train" not in {action.stage for action in lab.stale()}


def test_diff_also_takes_all_seeds_of_the_two_settings(new_lab, capsys):
    lab = new_lab({"sweep": {"optimizer.lr": [0.003, 0.01], "seed": [1, 2]}, "train.steps": 3})
    lab.set({"evaluation": {"inline": True}})
    lab.run_to_results()
    capsys.readouterr()
    assert lab.samerun("diff", "lr=0.003,seed=1", "lr=0.01,seed=1", "--json") == 0
    found = json.loads(capsys.readouterr().out)
    [one], [both] = found["paired"], found["paired_over_seeds"]
    leads = [
        final(lab, f"lr=0.01,seed={seed}", "held") - final(lab, f"lr=0.003,seed={seed}", "held") for seed in (1, 2)
    ]
    assert both["difference"] == pytest.approx(sum(leads) / 2, abs=1e-5)
    assert both["covers_seeds"] and both["high"] - both["low"] > one["high"] - one["low"]
