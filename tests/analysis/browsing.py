"""Ways to look at a report in the browser."""

import re
from contextlib import contextmanager

import numpy as np
import pandas as pd

DESKTOP = {"width": 1360, "height": 900}
SEEDS = {"lr=0.001,seed=1": (1e-3, 1, 0.5), "lr=0.001,seed=2": (1e-3, 2, 1.0), "lr=0.01,seed=1": (0.01, 1, 0.5)}


@contextmanager
def watched_page(browser, **options):
    page, problems = browser.new_page(**{"viewport": DESKTOP, "offline": True} | options), []
    page.set_default_timeout(180_000)  # Only against a hang: a busy machine must not fail a test.
    own = re.compile(r"file:.*/report\.html|blob:")
    page.on("request", lambda request: own.match(request.url) or problems.append(request.url))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    yield page
    page.close()
    assert not problems


def go_to(page, fragment):
    script = """hash => location.hash.slice(1) === hash || new Promise(done => {
        addEventListener("hashchange", () => done(), {once: true}); location.hash = hash })"""
    page.evaluate(script, fragment)


def drag_to_zoom(page, chart):
    page.locator(f"#{chart}").scroll_into_view_if_needed()
    box = page.locator(f"#{chart} .nsewdrag").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 3)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.75, box["y"] + box["height"] - 2, steps=3)
    page.mouse.up()
    page.wait_for_function("id => location.hash.includes(`x.${id}=`)", arg=chart)


def points_in_sight(page, chart):
    (left, right), (low, high) = (
        10 ** np.array(found["range"]) if found["type"] == "log" else found["range"]
        for found in (axis(page, chart, "xaxis"), axis(page, chart, "yaxis"))
    )
    points = [point for trace in traces(page, chart) for point in zip(trace["x"], trace["y"], strict=True)]
    return sum(left <= x <= right and low <= y <= high for x, y in points)


def named(page, chart, name):
    """The trace that is read when the reader points at this line."""
    [trace] = [
        each for each in traces(page, chart) if each["name"] == name and "hovertext" in each and "text" not in each
    ]
    return trace


def metrics_of(results, run):
    return pd.read_csv(results / "runs" / run / "metrics.csv")


def traces(page, chart):
    return page.evaluate("id => document.getElementById(id).data", chart)


def axis(page, chart, name):
    return page.evaluate("([id, name]) => document.getElementById(id).layout[name]", [chart, name])


def column(page, heading):
    number = page.locator("#runs th").all_text_contents().index(heading) + 1
    return page.locator(f"#runs tbody td:nth-child({number})").all_inner_texts()


def rows_of(page, table):
    return page.eval_on_selector_all(f"{table} tbody tr", "rows => rows.map(r => [...r.cells].map(c => c.innerText))")
