"""Drawn mixtures, and the run that takes the best of them."""

import json
import random

import pytest

from tests.data.support import write_jsonl
from training.errors import UserError

SEARCH = {
    "data.sources.noise": {"path": "noise.jsonl"},
    "sweep": {"data.mixture": {"sample": 8}},
    "runs": {"search": {}, "by-size": {"data.mixture": ["text", "noise"]}, "best": {"data.mixture": "best"}},
    "evaluation.inline": True,
}


@pytest.fixture
def lab(new_lab):
    lab, pick = new_lab(SEARCH), random.Random(0)
    write_jsonl(lab.folder / "noise.jsonl", [{"text": "".join(pick.choices("0123456789", k=90))} for _ in range(200)])
    return lab


def mixtures(lab):
    return {name: run.spec.settings.data.mixture for name, run in lab.run(()).runs.items()}


def test_a_larger_search_keeps_the_draws_of_a_smaller_one(lab, capsys):
    few = mixtures(lab)
    assert list(few) == [*(f"search,mixture={number}" for number in range(1, 9)), "by-size"]
    assert sum(action.stage == "check" for action in lab.stale()) == 1
    assert lab.samerun("plan", "best") == 0
    assert "known only after this: fit a mixture to 8 runs" in capsys.readouterr().out
    lab.set({"sweep": {"data.mixture": {"sample": 100}}})
    many = mixtures(lab)
    shares = sorted(each["text"] for each in many.values() if isinstance(each, dict))
    assert few.items() <= many.items() and shares[5] < 0.2 < 0.4 < shares[50] < 0.6 < 0.8 < shares[-5]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sweep": None}, "`best` needs a search"),
        ({"sweep": {"data.mixture": {"sample": 0}}}, r"should be \{sample: N\}"),
        ({"data.validation": [], "data.sources.held": None}, "needs a search with data.validation"),
    ],
)
def test_what_cannot_work_is_refused_before_training(lab, changes, message):
    lab.set(changes)
    with pytest.raises(UserError, match=message):
        lab.run(())


@pytest.mark.slow
def test_one_call_searches_and_trains_the_best(lab, capsys):
    assert "the best mixture is" in lab.snakemake()
    weights = lab.manifest("best")["config"]["data"]["mixture"]
    losses = {run: float(lab.table("evaluations.csv", run)[0]["value"]) for run in ("best", "by-size")}
    assert weights["text"] > 0.7 and losses["best"] < losses["by-size"]
    capsys.readouterr()
    assert lab.samerun("fit", "--mixture", "--json") == 0
    assert json.loads(capsys.readouterr().out)["mixture"] == pytest.approx(weights, abs=0.05)
    assert lab.samerun("gc", "--delete") == 0
    assert not lab.stale()
