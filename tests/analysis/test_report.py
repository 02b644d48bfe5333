"""The report in headless Chromium. A network request or a console error fails the tests too."""

import html
import json
import re
from pathlib import Path
from urllib.parse import unquote, urlparse

import numpy as np
import pandas as pd
import pytest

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
    watched_page,
)
from tests.analysis.made_up_results import (
    TOKENS_PER_STEP,
    add_all_extras,
    change_manifest,
    ladder_loss,
    write_every_fate,
    write_experiment,
    write_ladder,
    write_run,
)


@pytest.mark.slow
def test_axes_smoothing_hover_and_zoom(tmp_path, open_report):
    metrics = pd.read_csv(write_run(tmp_path, "main") / "metrics.csv")
    write_experiment(tmp_path, ["main"])
    page = open_report()

    tokens = metrics.step * TOKENS_PER_STEP
    for name, x in {
        "tokens": tokens,
        "flops": 8e6 * tokens,
        "seconds": metrics.step_seconds.cumsum(),
        "step": metrics.step,
    }.items():
        page.select_option("[name=axis]", name)
        np.testing.assert_allclose(traces(page, "loss")[0]["x"], x, rtol=1e-6)

    page.fill("[name=smoothing]", "10")
    raw, smoothed, marks = traces(page, "loss")
    np.testing.assert_allclose(raw["y"], metrics.loss, rtol=1e-5)
    assert smoothed["y"][104] == pytest.approx(metrics.loss[metrics.step.between(94.5, 115.5)].mean(), rel=1e-5)
    assert (marks["x"], marks["text"]) == ([100], ["preempted"])
    page.fill("[name=smoothing]", "0")
    page.uncheck("[name=marks]")
    assert len(traces(page, "loss")) == 1

    page.locator("#validation_loss .point").nth(2).hover(force=True)
    assert "at step 100" in page.locator("#validation_loss .hoverlayer").text_content()

    drag_to_zoom(page, "loss")
    assert axis(page, "loss", "xaxis")["range"] == pytest.approx([100, 150], abs=3)

    page.check("[name=logX]")
    page.check("[name=logY]")
    assert [axis(page, "loss", name)["type"] for name in ("xaxis", "yaxis")] == ["log", "log"]

    gradients = np.mean(traces(page, "norms")[0]["z"])
    page.select_option("[name=tensor]", "weight")
    assert [gradients, np.mean(traces(page, "norms")[0]["z"])] == pytest.approx(np.log10([1e-4, 0.02]), abs=0.1)
    [line] = traces(page, "sizes")
    assert line["y"] == [0, 4, 4, 0, 0, 2, 2, 0]
    assert np.array(line["x"]) / line["x"][-1] == pytest.approx(np.array([0, 0, 90, 90, 120, 120, 180, 180]) / 180)
    for shown in ("75.0%", "7,222", "48 MB", "not to be, at step 200", "5d" * 32, "2.13.0", "preempted"):
        assert shown in page.inner_text("main")


@pytest.mark.slow
def test_a_zoom_outlasts_other_changes_until_a_double_click(page):
    drag_to_zoom(page, "loss")
    zoom = [axis(page, "loss", name)["range"] for name in ("xaxis", "yaxis")]
    page.uncheck("#controls [value='lr=0.01,seed=1']")
    assert [axis(page, "loss", name)["range"] for name in ("xaxis", "yaxis")] == zoom
    in_sight = points_in_sight(page, "loss")
    page.check("[name=logY]")
    assert points_in_sight(page, "loss") == in_sight > 50
    page.locator("#loss .nsewdrag").dblclick(force=True)
    page.wait_for_function("() => !location.hash.includes('x.loss')")
    assert points_in_sight(page, "loss") == sum(len(trace["x"]) for trace in traces(page, "loss"))


def test_a_download_explains_itself_and_the_files_are_linked(page, seeds):
    with page.expect_download() as started:
        page.click("figure:has(#validation_loss) [data-action=svg]")
    assert started.value.suggested_filename == "study-validation-loss-against-step.svg"
    texts = set(re.findall(r">([^<>]+)</text>", html.unescape(Path(started.value.path()).read_text())))
    assert texts >= {"study: Validation loss", "Validation loss", "Step", *SEEDS}

    addresses = page.eval_on_selector_all("a", "links => links.map(link => link.href)")
    tables = {path for path in seeds.glob("runs/*/*") if path.suffix == ".csv" or path.name == "manifest.json"}
    assert {Path(unquote(urlparse(each).path)) for each in addresses} == {
        seeds / "summary.csv",
        seeds / "plots",
        *tables,
    }


def test_pointing_at_a_smoothed_curve_gives_the_measured_value(page, seeds):
    go_to(page, "smoothing=20&hide=lr=0.001,seed=2&hide=lr=0.01,seed=1&marks=0")
    page.locator("#loss .nsewdrag").scroll_into_view_if_needed()
    on_smoothed = """() => { const path = [...document.querySelectorAll("#loss .js-line")].at(-1);
        const {x, y} = path.getPointAtLength(0.7 * path.getTotalLength()).matrixTransform(path.getScreenCTM());
        return [x, y] }"""
    page.mouse.move(*page.evaluate(on_smoothed))
    shown = re.search(r"seed=1: ([\d.]+) at step (\d+), smoothed ([\d.]+)", page.text_content("#loss .hoverlayer"))
    measured, step, smoothed = map(float, shown.groups())
    loss = metrics_of(seeds, "lr=0.001,seed=1").set_index("step").loss
    assert measured == float(f"{loss[step]:.6g}")
    assert smoothed == float(f"{loss[(loss.index >= step * 0.8) & (loss.index <= step * 1.2)].mean():.4g}")


def test_an_unticked_run_leaves_every_chart(page, seeds):
    first, second, other = (metrics_of(seeds, name).loss for name in SEEDS)
    finals = [
        pd.read_csv(seeds / "runs" / name / "evaluations.csv").query("metric == 'loss'").value.iloc[-1]
        for name in SEEDS
    ]
    np.testing.assert_allclose(named(page, "seeds_loss", "lr=0.001")["y"], (first + second) / 2, rtol=1e-5)
    sweep = named(page, "sweep_0", "all runs")
    assert sweep["y"] == pytest.approx([np.mean(finals[:2]), finals[2]])
    assert sweep["error_y"]["array"] == [pytest.approx(np.std(finals[:2], ddof=1)), None]

    page.uncheck("#controls [value='lr=0.001,seed=1']")
    np.testing.assert_allclose(named(page, "seeds_loss", "lr=0.001")["y"], second, rtol=1e-5)
    assert named(page, "sweep_0", "all runs")["y"] == pytest.approx(finals[1:])
    charts = page.eval_on_selector_all(".chart", "charts => charts.map(c => [c.data, c.closest('figure').innerText])")
    assert "lr=0.001,seed=2" in str(charts) and "lr=0.001,seed=1" not in str(charts)

    page.click("[name=none]")
    assert not page.eval_on_selector_all(".chart", "charts => charts.flatMap(chart => chart.data)")
    page.click("[name=all]")
    np.testing.assert_allclose(named(page, "loss", "lr=0.01,seed=1")["y"], other, rtol=1e-5)


def test_each_seed_has_its_own_clock(page, seeds):
    page.select_option("[name=axis]", "seconds")
    runs = [metrics_of(seeds, name) for name in list(SEEDS)[:2]]
    mean = named(page, "seeds_loss", "lr=0.001")
    expected = np.mean([np.interp(mean["x"], run.step_seconds.cumsum(), run.loss) for run in runs], axis=0)
    np.testing.assert_allclose(mean["y"], expected, rtol=1e-4)
    ends = [trace["x"][-1] for trace in traces(page, "seeds_loss") if "seed=" in trace["name"]]
    assert ends == pytest.approx([run.step_seconds.sum() for run in runs]) and len(mean["x"]) > 40


def test_the_keyboard_reads_and_zooms(page, seeds):
    def after(*keys):
        for key in keys:
            page.keyboard.press(key)
        return page.evaluate("() => document.activeElement.closest('figure').querySelector('output').value")

    page.focus("figure:has(#loss) [data-action=png]")
    loss = metrics_of(seeds, "lr=0.001,seed=2").loss
    assert after("Tab", "Home", "ArrowRight", "ArrowDown").startswith(f"lr=0.001,seed=2: {loss[1]:.6g} at step 2,")
    page.wait_for_selector("#loss .hoverlayer text >> nth=-1")
    assert "zoom" in page.inner_text("#keys:visible")
    assert "at step 100" in after("End", "+", "+")
    assert axis(page, "loss", "xaxis")["range"] == pytest.approx([75, 100], abs=1.5)
    after("Shift+ArrowLeft")
    assert axis(page, "loss", "xaxis")["range"] == pytest.approx([69, 94], abs=1.5)
    assert "at step 1," in after("0", "Home")

    page.focus("#norms")
    assert "model.layers.1.mlp.weight" in after("Home", "ArrowDown")
    page.focus("#timeline")
    assert "4 ranks" in after("Home")
    page.locator(".run > summary").first.focus()
    hidden_or_unmarked = """() => { const at = document.activeElement, bar = document.getElementById("controls");
        const [own, after] = [getComputedStyle(at), getComputedStyle(at, "::after")];
        const ring = at.matches(".chart") ? after.borderStyle : own.outlineStyle;
        return at.getBoundingClientRect().top < bar.getBoundingClientRect().bottom || ring !== "solid" }"""
    visited = []
    while "loss" not in visited:
        page.keyboard.press("Shift+Tab")
        visited.append(page.evaluate("() => document.activeElement.id"))
        assert not page.evaluate(hidden_or_unmarked), visited


@pytest.mark.slow
def test_the_address_holds_the_view(page):
    def view():
        """Without the tooltip, which comes a moment after a drag and belongs to the pointer."""
        return page.evaluate("""() => [
            document.querySelectorAll(".hoverlayer").forEach(layer => layer.replaceChildren()),
            [...document.querySelectorAll(".chart")].map(c => [c.data, c.layout.xaxis.range, c.layout.yaxis.range]),
            [...document.forms].map(form => [...new FormData(form)]), document.querySelector("main").innerText]""")

    untouched = view()
    go_to(page, "axis=nonsense&smoothing=x&hide=gone&x.loss=1~b&x.gone=1~2&sort.runs=gone&norms=gone")
    assert view() == untouched
    page.select_option("[name=axis]", "tokens")
    page.check("[name=logX]")
    page.uncheck("#controls [value='lr=0.001,seed=2']")
    page.select_option("[name=tensor]", "weight")
    for _ in range(2):
        page.click("#runs th:has-text('Validation loss')")
    page.locator(".run > summary").last.click()
    drag_to_zoom(page, "loss")
    chosen = view()
    page.reload()
    assert view() == chosen != untouched


def test_on_paper_nothing_is_folded_or_cut_off(page):
    # This listener runs after the page's own, and so sees what the browser is about to print.
    page.evaluate("""() => addEventListener("beforeprint", () => { window.printed = {
        folded: document.querySelectorAll("details:not([open])").length,
        right: Math.max(...[...document.querySelectorAll("main :is(table, figure, .main-svg)")].map(
            part => part.getBoundingClientRect().right - document.querySelector("main").getBoundingClientRect().left)),
        cropped: [...document.querySelectorAll(".chart")].filter(c => c.layout.width !== c.clientWidth).length,
        legend: document.querySelector("figure:has(#loss) .legend").innerText }}, {once: true})""")
    width = axis(page, "loss", "width")
    assert page.pdf(format="A4").startswith(b"%PDF")
    printed = page.evaluate("() => window.printed")
    assert (printed["folded"], printed["cropped"], printed["legend"].split()) == (0, 0, list(SEEDS))
    assert printed["right"] <= 190 / 25.4 * 96  # A4 without its margins, in pixels
    assert (axis(page, "loss", "width"), page.locator("details[open]").count()) == (width, 0)


def test_on_a_phone_a_swipe_over_a_chart_scrolls_the_page(browser, seeds):
    with watched_page(browser, viewport={"width": 375, "height": 700}, is_mobile=True, has_touch=True) as page:
        page.goto((seeds / "report.html").as_uri())
        assert page.evaluate("() => document.documentElement.scrollWidth") == 375
        page.evaluate("() => document.getElementById('loss').scrollIntoView({block: 'center'})")
        assert page.locator("#loss .nsewdrag").bounding_box()["width"] > 270
        result = page.locator("#runs th:has-text('Validation loss')").bounding_box()
        assert result["x"] + result["width"] < 375
        top, ranges = page.evaluate("() => scrollY"), [axis(page, "loss", name) for name in ("xaxis", "yaxis")]
        touch = page.context.new_cdp_session(page)
        for kind, y in [("touchStart", 420), *(("touchMove", y) for y in (380, 330, 280))]:
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 100 + y // 4, "y": y}]})
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        page.wait_for_function("top => scrollY > top + 80", arg=top)
        assert [axis(page, "loss", name) for name in ("xaxis", "yaxis")] == ranges
        assert page.locator("#controls").bounding_box()["y"] < 0


@pytest.mark.slow
def test_a_sweep_in_which_runs_meet_every_fate(tmp_path, open_report):
    names = write_every_fate(tmp_path)
    manifest = tmp_path / "runs/lr=0.001/manifest.json"
    manifest.write_text(manifest.read_text().replace('"ranks": 2', '"ranks": 1'))
    page = open_report()
    fates = ["halved", "finished", "finished", "running", "failed", "blew up", "pending", "diverged"]
    assert (column(page, "State"), page.locator("#runs th.setting").all_inner_texts()) == (fates, ["optimizer.lr"])
    assert page.inner_text("#conclusion p").startswith("lr=0.001 has the lowest validation loss")
    for notice in ("lr=1e+30 diverged at step 20", "lr=0.01 failed at step 30. ZeroDivisionError", "lr=0.1 blew up"):
        assert notice in page.inner_text("#notices")
    # The failed and the diverged run were evaluated at step 0 alone.
    validation = dict(zip(fates, column(page, "Validation loss"), strict=True))
    assert (validation["failed"], validation["diverged"]) == ("–", "–")
    assert validation["halved"].startswith("(step 50)") and validation["running"].startswith("(step 120)")
    assert ["preempted", "halved"] in [trace.get("text") for trace in traces(page, "loss")]
    assert re.search(r"\b1 rank\b", str(traces(page, "timeline")) + str(traces(page, "sizes")))
    assert "1 ranks" not in str(traces(page, "timeline")) + str(traces(page, "sizes"))

    for chart in ("loss", "validation_loss", "source_0"):
        assert axis(page, chart, "yaxis")["range"][1] < 11
    low, high = axis(page, "sweep_0", "yaxis")["range"]
    assert 2.3 < low < high < 4.2  # with the halved run, at its own loss
    ticks = dict(zip(*(axis(page, "sweep_0", "xaxis")[key] for key in ("tickvals", "ticktext")), strict=True))
    marks = {trace["name"]: ticks[trace["x"][0]] for trace in traces(page, "sweep_0")[1:]}
    assert marks == {"diverged": "1e+30", "blew up": "0.1", "failed": "0.01", "halved, at its last step": "3e-05"}
    assert np.ptp(np.diff(list(ticks))) == 0

    for heading in ("Run", "optimizer.lr"):
        for expected in (names, names[::-1]):
            page.click(f"#runs th:has-text('{heading}')")
            assert column(page, "Run") == expected
    for descending in (False, True):
        page.click("#runs th:has-text('Training loss')")
        *losses, gap, other_gap = column(page, "Training loss")
        assert (losses, gap, other_gap) == (sorted(losses, key=float, reverse=descending), "–", "–")

    go_to(page, "&".join(f"hide={name}" for name in names[:-1]))
    assert [trace["name"] for trace in traces(page, "validation_loss")] == ["lr=1e+30"]
    assert axis(page, "loss", "yaxis")["range"][1] > 4e4


def test_rollbacks_parts_probes_experts_averaged_weights_and_standard_errors(tmp_path, open_report):
    add_all_extras(write_run(tmp_path, "main"))
    write_experiment(tmp_path, ["main"])
    page = open_report()
    abandoned = named(page, "loss", "main, abandoned by rollback 1")
    assert (abandoned["x"][0], abandoned["x"][-1], max(abandoned["y"])) == (121, 130, 7e3)
    assert axis(page, "loss", "yaxis")["range"][1] < 10
    assert "began to rise at step 123, which was detected at step 130" in page.inner_text("#notices")
    command = "samerun inspect main --rollback 1"
    assert page.locator(".rollbacks td").all_inner_texts() == ["123", "130", "120", "batches 121 to 130", command]
    assert page.inner_text("#notices code") == command
    for chart in ("validation_loss", "source_1"):
        raw, averaged = (named(page, chart, name)["y"] for name in ("main", "main, averaged weights"))
        np.testing.assert_allclose(np.subtract(raw, averaged), 0.25, atol=1e-4)
    assert named(page, "task_0", "main")["error_y"]["array"] == [0.02] * 5
    assert "± 0.0200" in page.inner_text(".evaluations")
    expected = {"Training z_loss": [0.01] * 200, "Validation z_loss": [0.01] * 5, "entropy": [3.5, 2.5], "rank": [7, 9]}
    for title, values in (expected | {"Highest load of an expert": [1.9, 1.3]}).items():
        assert named(page, page.get_attribute(f".chart[aria-label='{title}']", "id"), "main")["y"] == values


@pytest.mark.slow
def test_a_ladder_shows_its_law_also_on_paper_and_on_a_phone(tmp_path, open_report, monkeypatch):
    monkeypatch.setattr("analysis.scaling.fit.RESAMPLES", 5)
    write_ladder(tmp_path)
    page = open_report()
    assert "L = E + A / Nalpha + B / Dbeta" in " ".join(page.inner_text("#law").split())
    constants = {"E": "1.7", "A": "60", "B": "90", "alpha": "0.35", "beta": "0.3"}
    assert rows_of(page, "#law") == [[name, value, f"{value} to {value}", ""] for name, value in constants.items()]
    assert [len(trace["x"]) for trace in traces(page, "sweep_0")] == [4, 4, 4]  # although the heads move along
    size = named(page, "scaling_flops", "64 k parameters")
    np.testing.assert_allclose(size["y"], ladder_loss(64_000, np.array(size["x"]) / 6 / 64_000))
    budget = 6 * 64_000 * 40 * TOKENS_PER_STEP
    for name in ("6.29e10 FLOPs", "the law at 6.29e10 FLOPs"):
        [line] = [each for each in traces(page, "scaling_isoflop") if each["name"] == name and "hovertext" in each]
        sizes, losses = np.array(line["x"]), np.array(line["y"])
        np.testing.assert_allclose(losses, ladder_loss(sizes, budget / 6 / sizes), rtol=1e-4)
    held_out = named(page, "scaling_fit", "largest runs, predicted from the others")
    np.testing.assert_allclose(held_out["y"], ladder_loss(256_000, np.array(held_out["x"])), rtol=1e-3)

    # Its table is wider than the paper. Every cell is printed, and none is made smaller.
    cells = """() => [...document.querySelectorAll(".card:has(#runs) table:not([hidden])")].map(table => ({
        fits: table.offsetWidth <= table.parentNode.clientWidth && !(table.style.zoom && table.style.zoom < 1),
        rows: [...table.rows].map(row => [...row.cells].map(cell => cell.textContent.trim())) }))"""
    [whole] = page.evaluate(cells)
    page.evaluate("() => dispatchEvent(new Event('beforeprint'))")
    left, right = page.evaluate(cells)
    assert left["fits"] and right["fits"]
    assert [a + b[1:] for a, b in zip(left["rows"], right["rows"], strict=True)] == whole["rows"]
    page.set_viewport_size({"width": 320, "height": 700})
    page.evaluate("() => dispatchEvent(new Event('afterprint'))")
    assert [table["rows"] for table in page.evaluate(cells)] == [whole["rows"]]
    assert len(set(axis(page, "timeline", "yaxis")["ticktext"])) == 12


def test_audits_faults_and_slow_nodes_are_on_the_timeline(tmp_path, open_report):
    folder, start, node = write_run(tmp_path, "a"), 1.8e9, "<b>n2"
    allocations = json.loads((folder / "manifest.json").read_text())["allocations"]
    allocations[0]["audits"] = [{"step": 40, "time": start + 20}, {"step": 80, "time": start + 40}]
    fault = {"step": 100, "node": node, "rank": 1, "back_to": 60, "time": start + 70, "job_id": "7", "device": "H100"}
    slow = {"node": "n4", "first_step": 120, "last_step": 160, "times_as_long": 2.5, "time": start + 110, "job_id": "8"}
    change_manifest(folder, allocations=allocations, audits={"passed": 2, "faults": [fault]}, slow_nodes=[slow])
    write_experiment(tmp_path, ["a"])
    page = open_report()
    marks = {trace.get("name"): trace for trace in traces(page, "timeline")}
    seconds = [[round(x) for x in marks[name]["x"]] for name in ("clean audit", "wrong bits", "slow node")]
    assert seconds == [[20, 40], [70], [110]]
    assert f"step 100, rank 1 on {node}" in html.unescape(marks["wrong bits"]["hovertext"][0])
    assert node in page.inner_text(".faults") and "2.5" in page.inner_text(".slow-nodes")


def test_the_best_run_is_compared_item_by_item_and_each_width_has_its_rate(tmp_path, open_report):
    names, text = [], "<script>window.ran=1</script>"
    for width, rate, loss in [(64, 0.1, 3.2), (64, 0.2, 3.1), (128, 0.1, 3.0), (128, 0.2, 3.3)]:
        config = {"model": {"settings": {"hidden_size": width}}, "optimizer": {"lr": rate}}
        folder = write_run(tmp_path, name := f"{width}-{rate}", config=config)
        step = json.loads((folder / "manifest.json").read_text())["step"]
        (folder / "evaluations.csv").write_text(f"step,split,source,metric,value\n{step},validation,held,loss,{loss}\n")
        rows = "".join(f"held,{number},loss,{loss + number - 3},10,40,{text}\n" for number in range(7))
        (folder / "items.csv").write_text(f"source,item,metric,value,tokens,bytes,text\n{rows}")
        names.append(name)
    write_experiment(tmp_path, names)
    page = open_report()
    assert "best learning rate is 0.2 at width 64, 0.1 at width 128" in page.inner_text("#conclusion")
    assert page.locator("#paired tbody b").all_inner_texts() == ["+0.1000", "+0.2000", "+0.3000"]
    assert "not the seed" in page.inner_text("#paired") and text in page.text_content("#paired details")


def test_markup_stays_text(tmp_path, open_report):
    text = "</script><script>window.ran=1</script><b>&amp;"
    folder = write_run(tmp_path, "a", run=text, message=text, warnings=[text], config={"note": text})
    other = write_run(tmp_path, "b", config={"note": "plain"})
    (folder / "samples.json").write_text(json.dumps([{"step": 1, "prompt": text, "text": text}]))
    for name, old in {"evaluations.csv": "wiki", "norms.csv": "layers.0"}.items():
        for table in (folder / name, other / name):
            table.write_text(table.read_text().replace(old, text))
    write_experiment(tmp_path, ["a", "b"], ("note",), name=text)
    page = open_report()
    assert page.evaluate("() => window.ran") is None
    assert page.locator("script").count() == 3
    assert page.locator(".samples").first.locator("pre").all_text_contents() == [text, text]
    for place in ("h1", "#runs", "#notices", "#conclusion", "#timeline", "#norms", ".sources", ".loss .legend"):
        assert text in page.text_content(place)
    assert text[:11] in page.text_content("#sweep_0")  # A long tick is shortened.


@pytest.mark.slow
@pytest.mark.parametrize("steps", [[0], [0, 1, 50]])
def test_a_study_in_progress_without_evaluations(tmp_path, open_report, steps):
    for seed, count in enumerate(steps):
        state = "running" if count else "pending"
        (write_run(tmp_path, f"seed={seed}", seed=seed, steps=count, state=state) / "evaluations.csv").unlink()
    write_experiment(tmp_path, [f"seed={seed}" for seed in range(len(steps))], ("seed",))
    page = open_report()
    assert column(page, "State") == ["running" if count else "pending" for count in steps]
    assert page.locator("#loss .js-line").count() > 0 if any(steps) else "No step" in page.inner_text("main")
    assert page.locator("#validation_loss").count() == 0
    assert not re.search(r"\b(nan|None|undefined)\b", page.inner_text("main"))


@pytest.mark.slow
def test_a_long_run_is_small_and_shows_a_one_step_spike(tmp_path, open_report):
    manifest = write_run(tmp_path, "main", steps=800_000, spike_at=456_789) / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"ranks": 4', '"ranks": 2'))
    write_experiment(tmp_path, ["main"])
    page = open_report()
    assert page.locator("#sizes").count() == 0  # The number of ranks never changed.
    raw = traces(page, "loss")[0]
    assert raw["y"][raw["x"].index(456_789)] == 9.75
    assert (tmp_path / "report.html").stat().st_size < 6e6
