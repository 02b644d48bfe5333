"""Scaling laws, fitted to points that a known law made."""

import json
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest

from analysis.results import read_experiment
from analysis.scaling import CannotFit, Law, fit_law, points_of
from analysis.scaling.table import read_points
from tests.analysis.made_up_results import write_experiment, write_run
from training import cli

TRUTH = Law(E=1.8, A=480, B=2100, alpha=0.35, beta=0.37)


def grid(sizes=(1e7, 3e7, 1e8, 3e8), lengths=(1e9, 3e9, 1e10), noise=0.0):
    size, tokens = (each.ravel() for each in np.meshgrid(sizes, lengths))
    loss = 1.8 + 480 / size**0.35 + 2100 / tokens**0.37
    return pd.DataFrame({"parameters": size, "tokens": tokens, "loss": loss}).assign(
        loss=loss * np.random.default_rng(1).lognormal(0, noise, len(loss))
    )


@pytest.mark.slow
def test_the_command_recovers_a_known_law_inside_its_intervals(tmp_path, capsys):
    table = grid(np.geomspace(1e7, 1e10, 10), np.geomspace(1e9, 1e12, 8), noise=0.005)
    table.loc[[3, 40], "loss"] *= 1.5  # two runs with a bad rate
    table.to_csv(tmp_path / "runs.csv", index=False)
    cli.main(["fit", str(tmp_path / "runs.csv"), "--json", "--flops", "1e21"])
    found = json.loads(capsys.readouterr().out)
    for name, value in asdict(TRUTH).items():
        assert found["intervals"][name][0] < value < found["intervals"][name][1], name
    for name in ("E", "alpha", "beta"):
        assert found[name] == pytest.approx(getattr(TRUTH, name), abs=0.015)
        assert np.ptp(found["intervals"][name]) < 0.06
    sizes = np.geomspace(1e8, 1e11, 3000)
    low, high = found["best"][0]["intervals"]["parameters"]
    assert low < sizes[TRUTH.loss(sizes, 1e21 / 6 / sizes).argmin()] < high < 1.4 * low
    assert [row["parameters"] for row in found["held_out"]] == [1e10] * 8
    assert max(abs(row["error"]) for row in found["held_out"]) < 0.02


@pytest.mark.slow
def test_a_floor_that_the_runs_do_not_show_is_not_taken_for_certain(tmp_path, capsys):
    """The losses of experiments/ladder.yaml. Their best law has E = 0, and many of their resampled tables' have not."""
    losses = [3.985, 3.811, 3.681, 3.568, 3.731, 3.480, 3.279, 3.125, 3.472, 3.144, 2.969, 2.757]
    grid((14928, 27384, 43168, 84720), (2e5, 4e5, 8e5)).assign(loss=losses).to_csv(tmp_path / "t.csv", index=False)
    cli.main(["fit", str(tmp_path / "t.csv")])
    said = " ".join(capsys.readouterr().out.split())
    assert "interval E 0 0 to 2." in said and "do not show where the loss levels off" in said


def test_held_out_runs_do_not_touch_their_prediction():
    table = grid()
    table.loc[table.parameters == 3e8, "loss"] *= 1.1
    assert list(fit_law(table).held_out.error) == pytest.approx([1 / 1.1 - 1] * 3, abs=1e-4)


def test_the_best_size_follows_the_tables_own_flops():
    table = grid().eval("flops = 40 * parameters ** 0.9 * tokens")
    sizes = np.geomspace(1e7, 1e11, 10_000)
    best = sizes[TRUTH.loss(sizes, 1e20 / (40 * sizes**0.9)).argmin()]
    assert fit_law(table).best_for(1e20)["parameters"] == pytest.approx(best, rel=0.01)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (grid().iloc[:0], "at least 6 runs"),
        (grid(sizes=(1e7, 1.01e7, 1e8)), "3 clearly different model sizes, not 2"),
        (grid(lengths=(1e9, 1e10)), "3 clearly different numbers of tokens, not 2"),
        (grid(np.geomspace(1e7, 1e9, 8), [1]).eval("tokens = 20 * parameters"), "cannot be told apart"),
        (grid().assign(loss=3.0), "does not fall"),
        (grid().eval("loss = loss + parameters ** 0.1"), "does not fall with the size"),
    ],
)
def test_points_that_determine_no_law_get_a_message(table, message):
    with pytest.raises(CannotFit, match=message):
        fit_law(table)


@pytest.mark.parametrize(
    "text",
    [
        "parameters,tokens,loss\n124000000,2500000000,3.125\n",
        "#,parameters,tokens,loss\n#1,124e6,2.5e9,3.125\n",
        "\ufeffMy runs\r\n\r\n Loss ;Tokens;note;PARAMETERS;\r\n3,125;2,5E+09;x;124.000.000;\r\n;;;;\r\n",
        'parameters, tokens, loss\n# a remark\n"124,000,000.00", 2.5B, 3.125',
        "parameters\ttokens\tloss\n124 M\t2\u00a0500\u00a0000\u00a0000\t3.125\nparameters\ttokens\tloss\n",
    ],
)
def test_ways_of_writing_a_table(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    points, left_out = read_points(tmp_path / "t.csv")
    assert (points.to_dict("records"), left_out) == ([{"parameters": 124e6, "tokens": 2.5e9, "loss": 3.125}], [])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("124.000,1e9,3", "t.csv:2: parameters: 124.000 is too few"),
        ("124,000,1e9,3", "t.csv:2: more values than columns"),
        ("Total,1e9,3", "t.csv:2: Total looks like a summary"),
        ("1e8,many,3", "t.csv:2: tokens: 'many' is not a number"),
        ("1e8,1e9,-3", "t.csv:2: loss: must be a number above 0"),
    ],
)
def test_a_doubtful_cell_is_named(tmp_path, row, message):
    (tmp_path / "t.csv").write_text(f"parameters,tokens,loss\n{row}\n")
    with pytest.raises(SystemExit, match=message):
        cli.main(["fit", str(tmp_path / "t.csv")])


def test_an_experiments_point_is_the_best_settings_mean_over_seeds(tmp_path):
    names = {f"{lr}-{seed}": {"lr": lr, "seed": seed} for lr in (1e-3, 1e-2) for seed in (1, 2)}
    names["halved"] = {"state": "halved", "parameters": 2, "steps": 10}
    names["tuned"] = {"config": {"model": {"pretrained": "gpt2"}}, "steps": 10}
    for name, changes in names.items():
        write_run(tmp_path, name, **{"steps": 20} | changes)
    write_experiment(tmp_path, list(names))
    runs = read_experiment(tmp_path).runs
    [point] = points_of(runs).to_dict("records")
    assert (point["runs"], point["tokens"], point["flops"]) == (["0.001-1", "0.001-2"], 20 * 4096, 20 * 4096 * 8e6)
    assert point["loss"] == pytest.approx(np.mean([run.loss("validation")[20] for run in runs[:2]]))
    runs[0].manifest["fingerprints"]["tokenizer"] = "another"
    with pytest.raises(CannotFit, match="cannot be compared"):
        points_of(runs)
