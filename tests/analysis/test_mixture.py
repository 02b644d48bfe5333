"""The fit of a mixture, on tables whose law is known."""

import json

import numpy as np
import pandas as pd
import pytest

from analysis.mixture.fit import fit_mixture
from analysis.mixture.proposal import limits_for, propose
from analysis.table_of_runs import CannotFit
from training import cli

NEEDS, NOISE = np.array([0.5, 0.3, 0.15, 0.05]), 0.003


def law(shares):
    """It is least where the shares plus 0.01 are in proportion to the needs."""
    return 3 - 0.2 * np.log(shares + 0.01) @ NEEDS


def runs(count, seed=0):
    random = np.random.default_rng(seed)
    shares = random.dirichlet(np.ones(4), count)
    return pd.DataFrame(shares, columns=["share.Web", "share.b", "share.c", "share.d"]).assign(
        loss=law(shares) + random.normal(0, NOISE, count)
    )


def fitted(capsys, *words):
    cli.main(["fit", "--mixture", *map(str, words), "--json"])
    return json.loads(capsys.readouterr().out)


def test_it_finds_the_best_mixture_and_predicts_others(tmp_path, capsys):
    runs(40).to_csv(tmp_path / "runs.csv", index=False)
    (others := runs(30, seed=1)).iloc[:, 3::-1].to_csv(tmp_path / "others.csv", index=False)
    found = fitted(capsys, tmp_path / "runs.csv", "--predict", tmp_path / "others.csv")
    assert list(found["mixture"]) == ["Web", "b", "c", "d"] and found["rank_correlation"] > 0.9
    proposed, best = law(np.array(list(found["mixture"].values()))), law(NEEDS * 1.04 - 0.01)
    assert proposed - best < NOISE < law(runs(40).drop(columns="loss").to_numpy()).min() - best
    assert found["predictions"] == pytest.approx(others.loss.tolist(), abs=0.02)
    messy = runs(40).to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n").replace("loss", "Loss")
    (tmp_path / "messy.csv").write_bytes(f"My search\r\n\r\n{messy}".encode("utf-8-sig"))
    assert fitted(capsys, tmp_path / "messy.csv")["mixture"] == found["mixture"]


def test_no_source_is_repeated_more_often_than_is_allowed():
    table, sizes = runs(40), {"share.Web": 50, "share.b": 1000, "share.c": 1000, "share.d": 1000}
    mixture = propose(fit_mixture(table.drop(columns="loss"), table.loss.to_numpy()), limits_for(sizes, 1000, 4))
    assert 0.17 < mixture["share.Web"] <= 0.2 and sum(mixture.values()) == pytest.approx(1, abs=1e-4)
    with pytest.raises(CannotFit, match=r"10 times in any mixture. Raise data.max_repeats"):
        limits_for(sizes, 30_500, 4)


def test_noise_is_called_no_better_than_chance():
    shares = runs(32).drop(columns="loss")
    verdicts = [fit_mixture(shares, np.random.default_rng(seed).normal(size=32)).beats_chance for seed in range(10)]
    assert not any(verdicts)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("share.a,share.b,loss\n0.5,0.5,3\n0.5,0.3,3\n", "runs.csv:3: the shares add up to 0.8"),
        ("share.a,share.b,loss\n0.5,half,3\n", "runs.csv:2: share.b: 'half' is not a number"),
        ("share.a,share.b,loss\n0.5,0.5,3\n", "8 to 2,000 runs with different shares, and there are 1"),
        ("a,b,loss\n0.5,0.5,3\n", "no line names the columns share.NAME"),
    ],
)
def test_a_bad_table_is_named(tmp_path, text, message):
    (tmp_path / "runs.csv").write_text(text)
    with pytest.raises(SystemExit, match=message):
        cli.main(["fit", "--mixture", str(tmp_path / "runs.csv")])


def test_small_noisy_searches_never_collapse_to_their_mean():
    for seed in range(12):
        random = np.random.default_rng(seed)
        shares = random.dirichlet(np.ones(3), 24)
        truth = 3 - 0.2 * np.log(shares + 0.01).sum(axis=1)
        fit = fit_mixture(pd.DataFrame(shares, columns=list("abc")), truth + random.normal(0, 0.02, 24))
        assert fit.beats_chance and (fit.predict(shares) - truth).std() < 0.02
