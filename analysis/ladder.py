"""For runs of three sizes or more: loss against FLOPs, the IsoFLOP curves and the fitted law."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from analysis import summary
from analysis.chart import NEUTRAL_COLOUR, Chart, Line, Point, Unrest
from analysis.results import Run
from analysis.scaling import CannotFit, Fit, fit_law, points_of
from analysis.text import compact, scientific

# Sizes or budgets that differ by less count as one. A budget is rounded to whole steps, for instance.
NEARLY_THE_SAME = 1.1
CURVE_POINTS = 40


@dataclass
class Ladder:
    charts: list[Chart]
    fit: Fit | None
    obstacle: str
    """Why there is no fit."""


def make_ladder(runs: list[Run]) -> Ladder | None:
    """None without three sizes whose losses can be compared."""
    try:
        best = points_of(runs)
    except CannotFit:
        return None
    if (np.diff(np.log(np.unique(best.parameters.astype(float)))) > np.log(NEARLY_THE_SAME)).sum() < 2:
        return None
    try:
        fit, obstacle = fit_law(best), ""
    except CannotFit as error:
        fit, obstacle = None, str(error)
    # A row per run again, so that the reader can untick a seed.
    table = best.explode("runs").rename(columns={"runs": "run"})
    table["loss"] = table.run.map(summary.final_losses(runs, summary.VALIDATION_LOSS))
    title = "Final validation loss"
    charts = [
        Chart("scaling_flops", "scaling", title, list(_against_flops(table, fit)), "FLOPs", "log"),
        Chart("scaling_isoflop", "scaling", "Loss at equal FLOPs", list(_isoflop(table, fit)), "Parameters", "log"),
        Chart("scaling_fit", "scaling", "Loss and the law", list(_fitted(table, fit)), "Tokens", "log"),
    ]
    for chart in charts[1:]:
        chart.note = "dashed: the law" * bool(fit)
    return Ladder([chart for chart in charts if chart.lines], fit, obstacle)


def _points(rows: pd.DataFrame, x: str) -> list[Point]:
    return [Point(*values) for values in zip(rows.run, rows[x].astype(float), rows.loss, strict=True)]


def _span(values: pd.Series) -> np.ndarray:
    return np.geomspace(values.min() / 1.2, values.max() * 1.2, CURVE_POINTS)


def _guide(label: str, x: np.ndarray, y: np.ndarray | list[float], tag: str = "") -> Line:
    """A curve of the law. One without a tag is named in the legend."""
    looks: dict[str, Any] = {"style": "dashed", "colour": NEUTRAL_COLOUR, "unrest": Unrest.NEVER_SETS_THE_TOP}
    return Line(label, [], pd.Series(y, x), in_legend=not tag, tag=tag, **looks)


def _against_flops(table: pd.DataFrame, fit: Fit | None) -> Iterator[Line]:
    for symbol, (size, rows) in enumerate(table.groupby("parameters")):
        yield Line.through(f"{compact(size)} parameters", _points(rows, "flops"), symbol=symbol)
    if fit:
        budgets = _span(table.flops)
        yield _guide("the law, at the best size", budgets, [fit.best_for(budget)["loss"] for budget in budgets])


def _isoflop(table: pd.DataFrame, fit: Fit | None) -> Iterator[Line]:
    """The budgets that were spent on three sizes or more. If there are none, the law's curves for four budgets."""
    measured = [rows for rows in _by_budget(table) if rows.parameters.nunique() >= 3]
    budgets = [rows.flops.mean() for rows in measured] or np.geomspace(table.flops.min(), table.flops.max(), 4)
    for number, budget in enumerate(budgets):
        label = f"{scientific(float(budget))} FLOPs"
        if measured:
            yield Line.through(label, _points(measured[number], "parameters"), "points" if fit else "solid", number)
        if fit:
            sizes = _span(table.parameters)
            yield _guide(f"the law at {label}", sizes, fit.law.loss(sizes, fit.tokens_for(budget, sizes)), label)


def _by_budget(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    rest = table.dropna(subset="flops")
    while len(rest):
        is_same = rest.flops <= NEARLY_THE_SAME * rest.flops.min()
        yield rest[is_same]
        rest = rest[~is_same]


def _fitted(table: pd.DataFrame, fit: Fit | None) -> Iterator[Line]:
    if not fit:
        return
    for symbol, (size, rows) in enumerate(table.groupby("parameters")):
        label, tokens = f"{compact(size)} parameters", _span(rows.tokens)
        yield Line.through(label, _points(rows, "tokens"), "points", symbol)
        yield _guide(f"the law at {label}", tokens, fit.law.loss(size, tokens), compact(size))
    if len(fit.held_out):
        predicted = fit.held_out.set_index("tokens").predicted.sort_index()
        yield Line("largest runs, predicted from the others", [], predicted, style="rings", colour=NEUTRAL_COLOUR)
