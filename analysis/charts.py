"""What is drawn. The static figures and the report render the same charts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd

from analysis import curves, study
from analysis.results import Experiment, Run, last
from analysis.text import is_number, setting_text

TRAINING_CURVES = {
    "lr": ("learning_rate", "Learning rate"),
    "grad_norm": ("gradient_norm", "Gradient norm"),
    "tokens_per_second": ("throughput", "Tokens per second"),
    "mfu": ("mfu", "Model FLOPs utilisation"),
    "weight_norm": ("weight_norm", "Weight norm (L2)"),
}


@dataclass
class Line:
    label: str
    runs: list[str]
    """The runs it is made from. It has the colour of the first."""
    curve: pd.Series
    means: pd.Series | None = None
    """For a noisy curve: its bucket means."""
    spread: pd.Series | None = None
    """For a mean over seeds: their standard deviation."""


@dataclass
class Chart:
    name: str
    section: Literal["loss", "training", "seeds", "sources", "tasks", "sweeps"]
    title: str
    lines: list[Line]
    setting: str | None = None
    """The swept setting on the x axis; None where that is the step."""
    scale: Literal["linear", "log", "category"] = "linear"
    ticks: list[Any] = field(default_factory=list)
    tick_labels: list[str] = field(default_factory=list)
    ceiling: bool = False
    """Whether a diverged run leaves the frame at the top, instead of flattening the others."""


def make_charts(experiment: Experiment) -> list[Chart]:
    """Every chart for which there is something to draw."""
    runs = experiment.runs
    validation = {run.name: run.loss("validation") for run in runs}
    charts = [
        Chart("loss", "loss", "Training loss", _per_step(runs, "loss")),
        Chart("validation_loss", "loss", "Validation loss", _thinned(runs, validation)),
        *(Chart(name, "training", title, _per_step(runs, metric)) for metric, (name, title) in TRAINING_CURVES.items()),
        _over_seeds("seeds_loss", "Training loss", runs, lambda run: run.means["loss"]),
        _over_seeds("seeds_validation_loss", "Validation loss", runs, lambda run: validation[run.name]),
        *_per_source(runs),
        *_against_settings(experiment, validation),
    ]
    for chart in charts:
        chart.lines = [line for line in chart.lines if len(line.curve)]
        chart.ceiling = chart.section in ("loss", "sources") or chart.name.endswith("_norm")
    return [chart for chart in charts if chart.lines]


def _per_step(runs: list[Run], metric: str) -> list[Line]:
    return [Line(run.name, [run.name], run.curves[metric], run.means.get(metric)) for run in runs]


def _thinned(runs: list[Run], by_run: dict[str, pd.Series], share: float = 0.5) -> list[Line]:
    return [
        Line(run.name, [run.name], curves.extremes(by_run[run.name].sort_index(), int(run.buckets * share)))
        for run in runs
        if run.name in by_run
    ]


def _over_seeds(name: str, title: str, runs: list[Run], curve: Callable[[Run], pd.Series]) -> Chart:
    lines = []
    for label, group in study.seed_groups(runs).items():
        group = [run for run in group if run.state != "diverged"]
        mean, spread = curves.mean_and_spread([curves.means(curve(run), 2 * run.buckets) for run in group])
        lines.append(Line(label, [run.name for run in group], mean, spread=spread))
    return Chart(name, "seeds", title, lines)


def _per_source(runs: list[Run]) -> Iterator[Chart]:
    """The loss of each validation source, if there are several, and each score of each task."""
    found: dict[tuple[str, str], dict[str, pd.Series]] = {}
    for run in runs:
        rows = run.evaluations[run.evaluations.split == "validation"].set_index("step")
        for (source, metric), values in rows.groupby(["source", "metric"], sort=False).value:
            found.setdefault((source, metric), {})[run.name] = values
    sources = {source for source, metric in found if metric == "loss"}
    for number, ((source, metric), by_run) in enumerate(found.items()):
        if metric == "loss" and len(sources) > 1:
            yield Chart(f"source_{number}", "sources", f"{source}: loss", _thinned(runs, by_run, 0.1))
        elif source not in sources and "_stderr" not in metric:
            yield Chart(f"task_{number}", "tasks", f"{source}: {metric}", _thinned(runs, by_run, 0.1))


def _against_settings(experiment: Experiment, validation: dict[str, pd.Series]) -> Iterator[Chart]:
    """The final loss of finished runs against each swept setting: a line per combination of the other settings."""
    finished = [run for run in experiment.runs if run.state == "finished"]
    validated = all(len(validation[run.name]) for run in finished)
    final = {run.name: last(validation[run.name]) if validated else run.final_loss for run in finished}
    finished = [run for run in finished if np.isfinite(final[run.name])]
    title = f"Final {'validation' if validated else 'training'} loss"
    for number, key in enumerate(experiment.swept):
        values = {run.name: run.setting(key) for run in experiment.runs}
        scale = "category" if key == "seed" else _scale(list(values.values()))
        if scale == "category":
            values = {name: setting_text(value) for name, value in values.items()}
        lines = []
        for group in study.alike_but_for(finished, key):
            names = [run.name for run in group]
            losses = pd.Series([final[name] for name in names], [values[name] for name in names])
            by_value = losses.groupby(level=0, sort=scale != "category")
            lines.append(Line(study.shared_name(group) or "all runs", names, by_value.mean(), spread=by_value.std()))
        states = pd.Series([run.state for run in experiment.runs], list(values.values()))
        ticks = list(dict.fromkeys(values.values()))
        labels = [f"{tick} (diverged)" if (states.loc[[tick]] == "diverged").all() else str(tick) for tick in ticks]
        yield Chart(f"sweep_{number}", "sweeps", title, lines, key, scale, ticks, labels)


def _scale(values: list[Any]) -> Literal["linear", "log", "category"]:
    if not all(is_number(value) for value in values):
        return "category"
    return "log" if min(values) > 0 and max(values) >= 8 * min(values) else "linear"
