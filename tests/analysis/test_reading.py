"""What a reader takes from the report, in headless Chromium: each test is a way in which it could mislead."""

import html
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from analysis.report import write_report
from analysis.results import read_together
from analysis.study import PALETTE
from analysis.text import compact
from tests.analysis.browsing import (
    SEEDS,
    axis,
    column,
    drag_to_zoom,
    go_to,
    metrics_of,
    named,
    points_in_sight,
    rows_of,
    traces,
)
from tests.analysis.made_up_results import change_manifest, write_experiment, write_ladder, write_result, write_run
from training.cli import main
from training.settings.experiment import load_experiment

pytestmark = pytest.mark.slow
PHONE = {"width": 375, "height": 700}


def write_evaluations(folder, rows):
    lines = (f"{step},validation,{source},{metric},{value}\n" for step, source, metric, value in rows)
    (folder / "evaluations.csv").write_text("step,split,source,metric,value\n" + "".join(lines))


def test_a_ladder_is_headed_by_its_law_and_a_colour_is_always_one_run(tmp_path, open_report, monkeypatch, capsys):
    monkeypatch.setattr("analysis.scaling.fit.RESAMPLES", 10)
    write_ladder(tmp_path)
    for number, table in enumerate(sorted(tmp_path.glob("runs/*/evaluations.csv"))):  # a law without a floor, and noise
        rows = pd.read_csv(table)
        rows.assign(value=(rows.value - 1.9) * (1 + 0.002 * (number % 3))).to_csv(table, index=False)
    page = open_report()
    summary = pd.DataFrame({name: column(page, name) for name in ("Run", "Parameters")})
    (tmp_path / "results").mkdir()
    (tmp_path / "results/demo").symlink_to(tmp_path)
    monkeypatch.chdir(tmp_path)
    main(["fit", "--json", "--configfile", str(Path(__file__).parents[2] / "config.yaml")])
    lines = page.inner_text("#conclusion").replace("\n\n", "\n").splitlines()
    for line, budget, best in zip(
        lines, ("costliest", "10 times", "100 times"), json.loads(capsys.readouterr().out)["best"], strict=False
    ):
        for name in ("parameters", "tokens"):
            assert "{} ({} to {}) {}".format(*map(compact, (best[name], *best["intervals"][name])), name) in line
        assert budget in line
    assert "edge of the grid" not in page.inner_text("#conclusion")
    assert rows_of(page, "#law")[0][::3] == ["E", "at its bound of 0"]

    colours = {name: named(page, "loss", name)["line"]["color"] for name in summary.Run}
    size = named(page, "scaling_flops", "64 k parameters")
    assert size["marker"]["color"] == [colours[name] for name in summary.Run[summary.Parameters == "64 k"]]
    for chart in ("sweep_0", "scaling_flops", "scaling_isoflop", "scaling_fit", "timeline"):
        for trace in traces(page, chart):
            assert not {str(trace.get(part, {}).get("color")) for part in ("line", "marker")} & set(PALETTE)
    assert traces(page, "timeline")[0]["marker"]["color"][::2] == list(colours.values())


@pytest.mark.parametrize("is_evaluated_at_100", [True, False])
def test_runs_of_two_lengths_are_compared_at_equal_tokens(tmp_path, spare_page, is_evaluated_at_100):
    for name, losses in {"A": {100: 4.0}, "B": {100: 3.77, 200: 3.33} if is_evaluated_at_100 else {200: 3.33}}.items():
        folder = write_run(tmp_path / name, "main", steps=max(losses))
        write_evaluations(folder, [(step, "web", "loss", loss) for step, loss in losses.items()])
        write_experiment(tmp_path / name, ["main"])
    write_report(tmp_path, read_together({name: tmp_path / name for name in "AB"}))
    spare_page.goto((tmp_path / "report.html").as_uri())
    text = spare_page.inner_text("#conclusion")
    assert "B/main 200 steps (819 k tokens), A/main 100 steps (410 k tokens)" in text
    if is_evaluated_at_100:
        assert text.startswith("At equal tokens (410 k), B/main has the lowest validation loss: 3.7700")
        assert "lead of 0.2300" in text and "0.6700" not in text
    else:
        expected = metrics_of(tmp_path / "A", "main").loss[90:100].mean()
        assert text.startswith(f"At equal tokens (410 k), A/main has the lowest training loss: {expected:.4f}")


def test_a_halving_shows_its_rule_the_places_and_each_own_loss(tmp_path, open_report):
    losses = {1: {10: 7.43}, 2: {10: 6.2, 20: 6.15}, 3: {10: 6.3, 20: 5.5, 40: 5.0}, 4: {10: 7.0}}
    for lr, own in losses.items():
        config = {"optimizer": {"lr": lr}, "halving": {"at_steps": [10, 20], "keep": 0.5, "within": []}}
        state = "finished" if lr == 3 else "halved"
        folder = write_run(tmp_path, f"lr={lr}", steps=max(own), config=config, state=state)
        write_evaluations(folder, [(step, "web", "loss", loss) for step, loss in own.items()])
    write_experiment(tmp_path, [f"lr={lr}" for lr in losses], ("optimizer.lr",))
    page = open_report()
    assert "ranked by their validation loss, and the best 50% go on" in page.inner_text("#halving")
    assert rows_of(page, "#halving") == [
        ["lr=3", "6.3000, place 2 of 4", "5.5000, place 1 of 2", "finished"],
        ["lr=2", "6.2000, place 1 of 4", "6.1500, place 2 of 2", "stopped at step 20"],
        ["lr=4", "7.0000, place 3 of 4", "–", "stopped at step 10"],
        ["lr=1", "7.4300, place 4 of 4", "–", "stopped at step 10"],
    ]
    assert page.locator("#halving").bounding_box()["y"] < 500
    assert named(page, "sweep_0", "halved, at its last step")["y"] == [7.43, 6.15, 7.0]
    assert points_in_sight(page, "sweep_0") == 4


def test_samples_sources_and_tasks_stand_side_by_side(tmp_path, open_report):
    for name, (text, wiki) in {"a": ("\n\n", 3.5), "b": ("", 3.25)}.items():
        folder = write_run(tmp_path, name, steps=10, config={"note": name})
        figures = [("web", "loss", 3), ("wiki", "loss", wiki), ("quiz", "acc", 1)]
        write_evaluations(folder, [(10, *each) for each in figures])
        (folder / "samples.json").write_text(json.dumps([{"step": 10, "prompt": "To be", "text": text}]))
    write_experiment(tmp_path, ["a", "b"])
    page = open_report()
    left, right = (each.bounding_box() for each in page.locator(".samples .sample").all())
    assert left["y"] == right["y"] and page.locator(".samples").count() == 1
    assert page.locator(".sample").first.locator(".break").count() == 2
    assert page.locator(".sample pre").last.inner_text() == "nothing"
    assert page.locator("#scores th").all_inner_texts() == ["Run", "web/loss", "wiki/loss", "quiz/acc"]
    assert rows_of(page, "#scores") == [["a", "3.0000", "3.5000", "1.0000"], ["b", "3.0000", "3.2500", "1.0000"]]
    below, above = (each.bounding_box()["width"] for each in page.locator("#task_0 .point").all())
    low, high = axis(page, "task_0", "yaxis")["range"]
    assert axis(page, "task_0", "xaxis")["range"][0] == 0
    assert below > above + 3 and -0.05 < low < 1 < high < 1.05
    page.uncheck("#controls [value=a]")
    assert page.locator(".sample:visible").count() == 1


def test_a_wide_table_shows_all_rows_its_names_and_the_focus(tmp_path, open_report):
    names = [f"lr=0.00{number},model.settings.hidden_size=128,seed=1" for number in range(12)]
    for number, name in enumerate(names):
        config = {f"setting_{each}": number for each in range(9)}
        config["peft"] = {"targets": ["q_proj", "k_proj", "v_proj", "o_proj"], "rank": 8} if number else None
        write_result(tmp_path, name, 20 - number, config=config)
    write_experiment(tmp_path, names)
    page = open_report()
    page.set_viewport_size({"width": 1280, "height": 800})
    frame = page.locator(".scroll:has(#runs)")
    assert frame.evaluate("frame => frame.scrollHeight === frame.clientHeight && frame.scrollWidth > frame.clientWidth")
    frame.evaluate("frame => frame.scrollLeft = 1e4")
    winner = page.locator("#runs .best td").first
    assert winner.inner_text() == names[-1] and 0 < winner.bounding_box()["x"] < 60
    assert column(page, "peft")[1] == "targets: [q_proj, k_proj, v_proj, o_proj], rank: 8"
    assert page.eval_on_selector_all("#runs td", "cells => cells.every(cell => cell.scrollWidth <= cell.clientWidth)")

    page.set_viewport_size(PHONE)
    page.locator("#runs th button").last.focus()
    for _ in range(page.locator("#runs th").count() - 2):
        page.keyboard.press("Shift+Tab")
        focus, fixed = (page.locator(each).first.bounding_box() for each in (":focus", "#runs th"))
        assert fixed["x"] + fixed["width"] <= focus["x"] + 1 and focus["x"] + focus["width"] <= PHONE["width"]
    assert page.locator("figure:has(#loss) .legend span:visible").all_inner_texts() == names


def test_no_zoom_ends_in_a_blank_chart(tmp_path, open_report):
    write_run(tmp_path, "low", steps=100, seed=1, parameters=0)
    write_run(tmp_path, "high", steps=100, seed=2, offset=20, parameters=0)
    write_experiment(tmp_path, ["low", "high"])
    page = open_report()
    page.uncheck("#controls [value=high]")
    drag_to_zoom(page, "loss")
    x_range = axis(page, "loss", "xaxis")["range"]
    page.check("#controls [value=high]")
    page.uncheck("#controls [value=low]")
    assert points_in_sight(page, "loss") > 20 and axis(page, "loss", "xaxis")["range"] == x_range

    page.select_option("[name=axis]", "tokens")
    page.locator("#loss").press("End")
    page.select_option("[name=axis]", "step")
    for key in ("+", "+", *["Shift+ArrowRight"] * 12):
        page.locator("#loss").press(key)
        assert points_in_sight(page, "loss") > 0


def test_pointing_gives_every_run_rounded_once(tmp_path, open_report):
    for name, loss in {"a": 3.1234549, "b": 4.00005, "c": 5}.items():  # the first would become 3.1235 by way of 3.12345
        write_result(tmp_path, name, loss)
    write_experiment(tmp_path, ["a", "b", "c"])
    page = open_report()
    page.uncheck("#controls [value=c]")
    page.locator("#validation_loss .point").nth(1).hover(force=True)
    shown = re.findall(r"(\w): ([\d.]+) at step 10", page.text_content("#validation_loss .hoverlayer"))
    assert sorted(shown) == [("a", "3.12345"), ("b", "4.00005")]


def test_a_diverged_run_on_a_cpu_claims_nothing_that_it_has_not_done(tmp_path, open_report):
    folder = write_run(tmp_path, "main", steps=50, state="diverged", message="Set `rollback`, or `<b>`.")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["data"]["sources"][0]["tokens_taken"] = 200 * 4096
    manifest["allocations"][0] |= {"first_step": 1, "last_step": 0}
    change_manifest(folder, **manifest | {"steps": 200, "hardware": {"device": "cpu"}})
    pd.read_csv(folder / "metrics.csv").assign(mfu=8.82).to_csv(folder / "metrics.csv", index=False)
    write_experiment(tmp_path, ["main"])
    page = open_report()
    assert (column(page, "Tokens"), rows_of(page, ".data")[0][5]) == (["205 k"], "204,800")
    assert [row[4] for row in rows_of(page, ".allocations")] == ["no step", "26 to 50"]
    assert page.locator("#mfu").count() == 0
    assert page.locator("#notices code").all_inner_texts() == ["rollback", "<b>"] and "`" not in page.inner_text("main")


@pytest.mark.parametrize(("chart", "words"), [("loss", "smoothed over ±3%"), ("seeds_loss", "one standard deviation")])
def test_a_download_says_what_was_done_to_the_values(page, chart, words):
    with page.expect_download() as started:
        page.click(f"figure:has(#{chart}) [data-action=svg]")
    assert words in html.unescape(Path(started.value.path()).read_text())


def test_a_chart_without_lines_says_why(page):
    assert page.locator(".empty:visible").count() == 0
    go_to(page, "&".join(f"hide={name}" for name in list(SEEDS)[:2]))
    assert page.inner_text("figure:has(#seeds_loss) .empty:visible") == "None of the ticked runs has this."
    page.click("[name=none]")
    assert page.locator(".empty:visible").all_inner_texts() == ["No run is ticked."] * page.locator(".chart").count()


def test_a_run_by_reward_shows_its_answers_and_its_settings_can_be_taken_away(rewarded_lab, spare_page, tmp_path):
    lab, page = rewarded_lab, spare_page
    assert lab.samerun("report") == 0
    page.goto((lab.results / "report.html").as_uri())
    rewards = [float(row["reward"]) for row in lab.table("metrics.csv")]
    np.testing.assert_allclose(named(page, "reward", "main")["y"], rewards, rtol=1e-5)
    *_, final = (float(row["value"]) for row in lab.table("evaluations.csv") if row["metric"] == "reward")
    assert page.locator(".tile").first.inner_text().split()[:3] == ["Validation", "reward", f"{final:.4f}"]
    assert (column(page, "State"), page.locator("#loss").count()) == (["finished"], 0)
    group = [row for row in lab.table("answers.csv") if (row["step"], row["group"]) == ("8", "1")]
    shown = page.locator(".answers > .texts small").all_inner_texts()
    assert sorted(text.partition(",")[0] for text in shown) == sorted(f"reward {float(r['reward']):.4f}" for r in group)

    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.click("text=All settings")
    page.click(".copy")
    page.wait_for_selector("text=Copied")
    (copy := tmp_path / "copy.yaml").write_text(page.evaluate("() => navigator.clipboard.readText()"))
    assert yaml.safe_load(copy.read_text()) == lab.manifest()["config"]
    assert load_experiment([copy]).runs["main"].objective == lab.spec().settings.objective


def test_a_large_study_shows_its_best_rows_first_and_draws_what_comes_into_sight(tmp_path, open_report, monkeypatch):
    monkeypatch.setattr("analysis.results.BUCKETS_IN_ALL", 1)
    names = [f"lr={number}" for number in range(100)]
    for number, name in enumerate(names):
        write_result(tmp_path, name, 199 - number, steps=500, spike_at=321, config={"optimizer": {"lr": number}})
    write_experiment(tmp_path, names, ("optimizer.lr",))
    page = open_report()
    assert page.locator("#runs tbody tr:visible").count() == 24 and column(page, "Run")[0] == "lr=99"
    assert traces(page, "timeline") is None
    page.check("[name=allRows]")
    assert page.locator("#runs tbody tr:visible").count() == 100
    page.locator("#loss").scroll_into_view_if_needed()
    page.wait_for_selector("#loss .js-line", state="attached")
    raw = named(page, "loss", "lr=7")
    assert len(raw["x"]) < 200 and raw["y"][raw["x"].index(321)] == 9.75
