"""The final loss against each swept setting."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from analysis import study, summary
from analysis.chart import Chart, Line, Mark, Point, Scale
from analysis.results import Experiment, Run
from analysis.text import is_number, setting_text

MOST_TICKS = 12
MARKED_FATES = ("diverged", "blew up", "failed", "halved")


def sweep_charts(experiment: Experiment) -> Iterator[Chart]:
    """A line per combination of the other settings. Keys that move together share the chart of the first."""
    runs = summary.rivals(experiment.runs)
    deciding = study.deciding_settings(replace(experiment, runs=runs))
    kind, losses = summary.results_of(runs)
    for number, key in enumerate(experiment.swept):
        if key not in deciding and (key != "seed" or not study.seed_groups(runs)):
            continue
        if key == "data.mixture" and len(losses) > MOST_TICKS:
            yield from _by_share([run for run in runs if run.name in losses], kind, losses)
            continue
        scale, places, ticks = _axis([run.setting(key) for run in runs], evenly=key == "seed")
        place = {run.name: x for run, x in zip(runs, places, strict=True)}
        lines = []
        groups = study.alike_in(runs, [other for other in deciding if other != key])
        for symbol, group in enumerate(groups):
            points = [Point(run.name, place[run.name], losses[run.name]) for run in group if run.name in losses]
            lines.append(Line.through(study.shared_name(group) or "all runs", points, symbol=symbol))
        marks = [_mark(run, place[run.name], kind) for run in runs if run.fate in MARKED_FATES]
        note = "bars: ± one standard deviation over seeds" * any(
            line.spread is not None and bool(line.spread.notna().any()) for line in lines
        )
        yield Chart(f"sweep_{number}", "sweeps", f"Final {kind}", lines, key, scale, ticks, marks, note)


def _mark(run: Run, place: float, kind: str) -> Mark:
    """A halved run stands at the figure that it was stopped for, unless that would flatten the others."""
    value = summary.curve_of(run, kind).get(run.manifest["step"], np.nan)
    if run.fate == "halved" and np.isfinite(value) and not run.ends_above_start:
        return Mark(run.name, place, run.fate, float(value), run.manifest["step"])
    return Mark(run.name, place, run.fate)


def _by_share(runs: list[Run], kind: str, losses: dict[str, float]) -> Iterator[Chart]:
    """Many mixtures make no readable ticks."""
    for number, source in enumerate(dict.fromkeys(source for run in runs for source in summary.shares(run))):
        points = [Point(run.name, summary.shares(run).get(source, 0), losses[run.name]) for run in runs]
        line = Line.through("all runs", points, "points")
        yield Chart(f"share_{number}", "sweeps", f"Final {kind}", [line], f"share of {source}")


def _axis(values: list[Any], *, evenly: bool) -> tuple[Scale, list[float], list[tuple[float, str]]]:
    """The scale, each value's place, and the ticks. Values are spaced evenly where their labels would crowd."""
    labels = [f"{value:.10g}" if isinstance(value, float) else setting_text(value) for value in values]
    if all(map(is_number, values)):
        ticks = sorted(dict(zip(values, labels, strict=True)).items())
        scale: Scale = "log" if ticks[0][0] > 0 and ticks[-1][0] >= 8 * ticks[0][0] else "linear"
        if len(ticks) > MOST_TICKS:
            return scale, values, []
        numbers = np.array([value for value, _ in ticks], dtype=float)
        gaps = np.diff(np.log(numbers) if scale == "log" else numbers)
        if not evenly and (len(gaps) < 2 or gaps.min() >= gaps.mean() / 2):
            return scale, values, ticks
        order = [label for _, label in ticks]
    else:
        order = list(dict.fromkeys(labels))
    return "linear", [order.index(label) for label in labels], list(enumerate(order))
