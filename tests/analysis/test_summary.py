import csv
import json
import math
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest

from analysis import curves, study
from analysis.charts import make_charts
from analysis.plots import STYLE, draw_figure, write_plots
from analysis.results import Experiment, read_experiment, read_run
from analysis.summary import distinct_allocations, write_summary
from analysis.sweeps import sweep_charts
from tests.analysis.made_up_results import write_experiment, write_grid, write_result, write_run

EVALUATIONS = """step,split,source,metric,value
0,validation,NA,loss,9
0,validation,NA,tokens,300
0,validation,2020,loss,9
0,validation,2020,tokens,100
1,validation,NA,loss,2
1,validation,NA,tokens,300
1,validation,2020,loss,6
1,validation,2020,tokens,100
1,validation,task,acc,0.5
2,validation,NA,loss,4
2,validation,NA,tokens,300
2,validation,2020,loss,{last}
2,validation,2020,tokens,100
2,test,book,loss,5
2,test,book,tokens,10
"""


def summary_rows(results):
    write_summary(read_experiment(results), results / "summary.csv")
    return list(csv.DictReader((results / "summary.csv").read_text().splitlines()))


@pytest.mark.parametrize(("last", "final", "best"), [("2", "3.0", ("3.0", "2")), ("nan", "", ("4.0", "1"))])
def test_figures_worked_out_by_hand(tmp_path, last, final, best):
    folder = write_run(tmp_path, "main", steps=2)
    (folder / "metrics.csv").write_text("step,loss,tokens_seen,mfu\n1,7.5,64,\n2,6.25,128,\n3,6.")
    (folder / "evaluations.csv").write_text(EVALUATIONS.format(last=last))
    write_experiment(tmp_path, ["main"], ("optimizer.lr",))
    assert summary_rows(tmp_path) == [
        {"run": "main", "state": "finished", "optimizer.lr": "0.0006", "steps": "2", "tokens": "128"}
        | {"final_loss": "6.25", "final_validation_loss": final, "best_validation_loss": best[0]}
        | {"best_validation_step": best[1], "test_loss": "5.0", "goodput": str((4 * 1 + 2 * 1) / (4 * 1.5 + 2 * 1))}
        | {"final_validation_step": "2", "final_ema_loss": "", "parameters": "1300000"}
        | {"non_embedding_parameters": "1000000", "flops": str(8e6 * 128), "device_hours": str((3 + 1) / 3600)}
        | {"bits_per_byte": "", "validation_loss.NA": "4.0", "validation_loss.2020": final and "2.0"}
    ]


def test_a_pending_run_has_a_row_and_a_formula_stays_text(tmp_path):
    folder = write_run(tmp_path, "main", steps=0, config={"note": "=1+1", "offset": -1, "mixture": {"a": 1}})
    (folder / "evaluations.csv").unlink()
    write_experiment(tmp_path, ["main"], ("note", "offset", "mixture"))
    [row] = summary_rows(tmp_path)
    assert (row["note"], row["offset"], json.loads(row["mixture"])) == ("'=1+1", "-1", {"a": 1})
    assert (row["state"], row["steps"], row["final_loss"], row["goodput"]) == ("pending", "0", "", "")


def test_a_shared_trunk_counts_once_in_the_total(tmp_path):
    job = {"job_id": "7", "started": 5.0, "ranks": 1}
    write_result(tmp_path, "long", 3, allocations=[job | {"seconds": 100}])
    write_result(tmp_path, "short", 3, allocations=[job | {"seconds": 40}, job | {"started": 60.0, "seconds": 9}])
    write_experiment(tmp_path, ["long", "short"])
    assert sorted(each["seconds"] for each in distinct_allocations(read_experiment(tmp_path).runs)) == [9, 100]


def test_results_of_another_format_are_refused(tmp_path):
    write_run(tmp_path, "main", format=2)
    write_experiment(tmp_path, ["main"])
    with pytest.raises(ValueError, match="has format 2"):
        read_experiment(tmp_path)


def test_sources_of_pairs_count_equally_too(tmp_path):
    folder = write_run(tmp_path, "main", steps=2)
    (folder / "evaluations.csv").write_text(EVALUATIONS.format(last=2).replace("tokens", "pairs"))
    write_experiment(tmp_path, ["main"])
    assert summary_rows(tmp_path)[0]["final_validation_loss"] == "3.0"
    assert [chart for chart in make_charts(read_experiment(tmp_path)) if chart.section == "objective"] == []


def test_a_run_that_explodes_at_once_blew_up_and_a_noisy_one_did_not(tmp_path):
    folder = write_run(tmp_path, "main", steps=2)

    def fate(losses):
        pd.DataFrame({"step": range(1, len(losses) + 1), "loss": losses}).to_csv(folder / "metrics.csv", index=False)
        return read_run(folder, 100).fate

    random = np.random.default_rng(0)
    # As with a rate of 10: the loss is in the hundreds within five steps, and comes down only a part of the way.
    assert fate([6.25, 6.24, 28, *(np.geomspace(900, 70, 117) * random.lognormal(0, 0.2, 117))]) == "blew up"
    # As in a fine-tuning with small batches that learns nothing, and whose first batches were easy.
    assert fate([*[1.3] * 5, *(2 * random.lognormal(0, 0.3, 115))]) == "finished"


@pytest.mark.parametrize(
    ("state", "exploded"), [("halved", (9, 50)), ("running", (9, 50)), ("finished", (9, 50)), ("finished", (9, 30))]
)
def test_no_run_that_exploded_flattens_a_chart_of_losses(tmp_path, state, exploded):
    write_run(tmp_path, "calm", steps=50, seed=2)
    folder = write_run(tmp_path, "wild", steps=50, state=state)
    for name, column in {"metrics.csv": "loss", "evaluations.csv": "value"}.items():
        table = pd.read_csv(folder / name)
        table.loc[table.step.between(*exploded), column] *= 100
        table.to_csv(folder / name, index=False)
    write_experiment(tmp_path, ["calm", "wild"])
    experiment = read_experiment(tmp_path)
    charts = [chart for chart in make_charts(experiment) if chart.section in ("loss", "sources")]
    assert [axes.get_ylim()[1] < 10 for axes in draw_figure(charts, experiment.runs).axes] == [True] * 4


def test_thinning_keeps_one_step_spikes_and_both_ends():
    curve = pd.Series(np.random.default_rng(0).normal(3, 0.1, 800_000), range(1, 800_001))
    curve[[123_457, 654_321, 700_001, 700_002]] = [9.0, -1.0, math.nan, math.inf]
    thinned = curves.extremes(curve, 600)
    assert len(thinned) < 1600
    assert {1, 123_457, 654_321, 800_000} <= set(thinned.index)
    assert np.isfinite(thinned).all()
    assert thinned.equals(curve[thinned.index])


def test_bucket_means_lie_on_a_straight_line():
    means = curves.means(pd.Series(np.arange(1, 10_001) * 2.0, range(1, 10_001)), 100)
    assert len(means) < 130
    np.testing.assert_allclose(means, 2 * means.index)


@pytest.mark.slow
def test_seeds_and_sweeps_leave_out_diverged_runs(tmp_path):
    write_grid(tmp_path)
    charts = {chart.name: chart for chart in make_charts(read_experiment(tmp_path))}
    seeds = [pd.read_csv(tmp_path / f"runs/lr=0.001,seed={seed}/metrics.csv").loss for seed in (1, 2)]
    lines = {line.label: line for line in charts["seeds_loss"].lines}
    assert set(lines) == {"lr=0.0003", "lr=0.001"}
    np.testing.assert_allclose(lines["lr=0.001"].curve, np.mean(seeds, axis=0))
    np.testing.assert_allclose(lines["lr=0.001"].spread, np.std(seeds, axis=0, ddof=1))

    finished = pd.DataFrame(summary_rows(tmp_path)).query("state == 'finished'").set_index("optimizer.lr")
    expected = finished.final_validation_loss.astype(float).groupby(float).mean()
    [line] = charts["sweep_0"].lines
    ticks = {place: float(label) for place, label in charts["sweep_0"].ticks}
    assert line.curve.rename(ticks).to_dict() == pytest.approx(expected.to_dict())
    assert {(ticks[mark.x], mark.fate) for mark in charts["sweep_0"].marks} == {(0.1, "diverged")}
    diverged = pd.DataFrame(summary_rows(tmp_path)).query("state == 'diverged'")
    assert {*diverged.final_loss, *diverged.final_validation_loss} == {""}


@pytest.mark.slow
@pytest.mark.parametrize(
    "values",
    [
        [0.0001, 0.0003, 0.001, 1e30],
        [0, 0.001, 0.01, 0.1],
        [1e-05 * 1.5**n for n in range(12)],
        range(100, 900, 50),
        [f"a/long/path/to/corpus-{n}.jsonl" for n in range(4)],
    ],
)
def test_the_ticks_of_a_sweep_do_not_overlap(tmp_path, values):
    run = read_run(write_result(tmp_path, "a", 3), 100)
    runs = [replace(run, name=str(value), manifest=run.manifest | {"config": {"key": value}}) for value in values]
    with mpl.rc_context(STYLE):
        figure = draw_figure(list(sweep_charts(Experiment("study", runs, ["key"]))), runs)
        figure.draw_without_rendering()
    labels = figure.axes[0].get_xticklabels()
    boxes = [label.get_window_extent() for label in labels]
    assert len(labels) >= 4
    if slant := math.radians(labels[0].get_rotation()):
        assert min(np.diff([box.x1 for box in boxes])) * math.sin(slant) >= 8 * figure.dpi / 72
    else:
        assert all(left.x1 < right.x0 for left, right in pairwise(boxes))


def test_only_differing_settings_and_environments_are_pointed_out(tmp_path):
    write_run(tmp_path, "a", config={"seed": 1, "peft": None, "train": {"steps": 5, "clip_norm": 1}})
    other = {"packages": {"torch": "2.12.0", "transformers": "5.27.1"}, "hardware": {"device": "cpu", "name": "EPYC"}}
    write_run(tmp_path, "b", config={"seed": 1, "peft": {"rank": 8}, "train": {"steps": 9, "clip_norm": 1}}, **other)
    write_run(tmp_path, "c", steps=0, config={"seed": 1, "peft": None, "train": {"steps": 5, "clip_norm": 1}})
    write_experiment(tmp_path, ["a", "b", "c"])
    experiment = read_experiment(tmp_path)
    assert study.differing_settings(experiment) == ["peft", "train.steps"]
    assert [(row["peft"], row["train.steps"]) for row in summary_rows(tmp_path)] == [
        ("", "5"),
        ('{"rank": 8}', "9"),
        ("", "5"),
    ]
    assert study.notices(experiment.runs) == [
        "The runs differ in hardware: NVIDIA H100 (a); EPYC (b)",
        "The runs differ in torch: 2.13.0 (a); 2.12.0 (b)",
    ]


@pytest.mark.slow
def test_plots_in_three_formats_replace_earlier_ones(tmp_path):
    label = r"$\broken{$ <b>"  # An error, if Matplotlib took it for a formula.
    write_run(tmp_path, "_a", config={"note": label})
    write_run(tmp_path, "b", state="diverged", config={"note": "plain"})
    write_experiment(tmp_path, ["_a", "b"], ("note",))
    (tmp_path / "plots").mkdir()
    for name in ("seeds.png", "mine.png"):
        (tmp_path / "plots" / name).touch()
    write_plots(tmp_path)
    for name in (
        "loss",
        "validation_loss",
        "learning_rate",
        "gradient_norm",
        "throughput",
        "sources",
        "tasks",
        "sweeps",
    ):
        for extension, start in {"svg": b"<?xml", "png": b"\x89PNG", "pdf": b"%PDF"}.items():
            assert (tmp_path / "plots" / f"{name}.{extension}").read_bytes().startswith(start)
    assert "<!-- _a -->" in (tmp_path / "plots/loss.svg").read_text()
    assert [(tmp_path / name).exists() for name in ("summary.csv", "plots/mine.png", "plots/seeds.png")] == [
        True,
        True,
        False,
    ]


def test_analysis_imports_neither_torch_nor_training_nor_yet_scipy():
    check = "import sys, analysis.plots, analysis.report; assert not {'torch', 'training', 'scipy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True, cwd=Path(__file__).parents[2])
