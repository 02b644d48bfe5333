"""Which charts there are, and those that have the step on their x axis."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import pandas as pd

from analysis import curves, study
from analysis.chart import Chart, Line, Section, Unrest
from analysis.ladder import Ladder
from analysis.results import COUNTS, SPIKED, UNSEEN, Experiment, Run
from analysis.summary import are_compared_by_bytes
from analysis.sweeps import sweep_charts

TRAINING_CURVES = {
    "lr": ("learning_rate", "Learning rate"),
    "grad_norm": ("gradient_norm", "Gradient norm"),
    "tokens_per_second": ("throughput", "Tokens per second"),
    "mfu": ("mfu", "Model FLOPs utilisation"),
    "weight_norm": ("weight_norm", "Weight norm (L2)"),
}
EXPERT_CURVES = {
    "balancing_loss": "Balancing loss",
    "max_load": "Highest load of an expert",
    "min_load": "Lowest load of an expert",
}
# What a validation source has beside the parts of the objective.
SOURCE_METRICS = ("loss", "perplexity", "bits_per_byte", *COUNTS)


def make_charts(experiment: Experiment, ladder: Ladder | None = None) -> list[Chart]:
    """Every chart for which there is something to draw."""
    runs = experiment.runs
    metric = "bits_per_byte" if are_compared_by_bytes(runs) else "loss"
    title = "Validation loss" if metric == "loss" else "Validation, bits per byte"
    rewarded, plain = ([run for run in runs if run.is_rewarded is wanted] for wanted in (True, False))
    charts = [
        _per_step("reward", "reward", "Training reward", rewarded, "reward"),
        _with_averaged("validation_reward", "reward", "Validation reward", rewarded, "reward"),
        _per_step("loss", "loss", "Training loss", plain, "loss"),
        _with_averaged("validation_loss", "loss", title, runs, metric),
        *(_per_step(name, "training", words, runs, column) for column, (name, words) in TRAINING_CURVES.items()),
        *_objective(runs),
        *_monitored(runs),
        _over_seeds("seeds_loss", "Training loss", plain, lambda run: run.means["loss"]),
        _over_seeds("seeds_validation_reward", "Validation reward", rewarded, lambda run: _validation(run, "reward")),
        _over_seeds("seeds_validation_loss", title, runs, lambda run: _validation(run, metric)),
        *_sources(runs, "reward" if rewarded else metric),
        *_tasks(runs),
        *sweep_charts(experiment),
    ]
    for chart in charts:
        chart.lines = [line for line in chart.lines if len(line.curve)]
        chart.is_share = chart.section in ("reward", "objective", "tasks") and all(
            line.curve.between(0, 1).all() for line in chart.lines
        )
    return [chart for chart in charts if chart.lines] + (ladder.charts if ladder else [])


def _unrest(run: Run, metric: str = "") -> Unrest:
    """A run can explode before it has finished, or be halved for it."""
    if (run.is_broken or run.ends_above_start) and metric not in ("tokens_per_second", "mfu"):
        return Unrest.BROKEN
    return Unrest.SPIKED if run.spiked and metric in ("loss", "grad_norm") else Unrest.CALM


def _line(run: Run, curve: pd.Series, share: float = 0.5, metric: str = "") -> Line:
    """The curve is thinned to this `share` of the run's buckets."""
    thinned = curves.extremes(curve.sort_index(), int(run.buckets * share))
    return Line(run.name, [run.name], thinned, unrest=_unrest(run, metric))


def _per_step(name: str, section: Section, title: str, runs: list[Run], metric: str) -> Chart:
    lines = [
        Line(run.name, [run.name], run.curves[metric], run.means.get(metric), unrest=_unrest(run, metric))
        for run in runs
        if metric in run.curves
    ]
    abandoned = [line for run in runs for line in _abandoned(run, metric)]
    return Chart(name, section, title, lines + abandoned, note="dotted: abandoned by a rollback" * bool(abandoned))


def _abandoned(run: Run, metric: str) -> Iterator[Line]:
    """A spike is shown whole, unless it would flatten the steps that were kept."""
    for number, steps in run.abandoned.items():
        if metric in steps:
            curve = curves.extremes(steps[metric], run.buckets // 10)
            is_huge = curve.max() > SPIKED * run.curves[metric].max()
            unrest = Unrest.NEVER_SETS_THE_TOP if is_huge else _unrest(run, metric)
            yield Line(f"{run.name}, abandoned by rollback {number}", [run.name], curve, style="dotted", unrest=unrest)


def _with_averaged(
    name: str, section: Section, title: str, runs: list[Run], metric: str, source: str | None = None
) -> Chart:
    """The validation loss of the weights as trained, and that of their moving average."""
    share = 0.5 if section in ("loss", "reward") else 0.1
    lines = [_line(run, _validation(run, metric, source), share, "loss") for run in runs]
    averaged = [_line(run, _validation(run, f"ema_{metric}", source), share, "loss") for run in runs]
    averaged = [replace(each, label=f"{each.label}, averaged weights", style="dashed") for each in averaged]
    note = "dashed: averaged weights" if any(len(line.curve) for line in averaged) else ""
    return Chart(name, section, title, lines + averaged, note=note)


def _validation(run: Run, metric: str, source: str | None = None) -> pd.Series:
    """Of one source, or else the mean over all."""
    return run.loss("validation", metric) if source is None else run.of_source(source, metric)


def _objective(runs: list[Run]) -> Iterator[Chart]:
    shown = {"reward"} if any(run.is_rewarded for run in runs) else set()
    for number, part in enumerate(dict.fromkeys(part for run in runs for part in run.parts if part not in shown)):
        yield _per_step(f"part_{number}", "objective", f"Training {part}", runs, part)
    measured = dict.fromkeys(metric for _, metric in _validated(runs, of_tasks=False) if metric not in shown)
    parts = [metric for metric in measured if metric not in SOURCE_METRICS and not metric.startswith(("ema_", UNSEEN))]
    for number, part in enumerate(parts):
        lines = [_line(run, _validation(run, part), 0.1) for run in runs]
        yield Chart(f"validation_part_{number}", "objective", f"Validation {part}", lines)


def _monitored(runs: list[Run]) -> Iterator[Chart]:
    for number, probe in enumerate(dict.fromkeys(probe for run in runs for probe in run.probes)):
        lines = [_line(run, run.probes[probe]) for run in runs if probe in run.probes]
        yield Chart(f"probe_{number}", "probes", probe, lines)
    for column, title in EXPERT_CURVES.items():
        yield Chart(column, "experts", title, [_line(run, run.experts[column]) for run in runs])


def _over_seeds(name: str, title: str, runs: list[Run], curve: Callable[[Run], pd.Series]) -> Chart:
    lines = []
    for label, group in study.seed_groups(runs).items():
        if group := [run for run in group if not run.is_broken]:
            mean, spread = curves.mean_and_spread([curves.means(curve(run), 2 * run.buckets) for run in group])
            unrest = max(_unrest(run, "loss") for run in group)
            lines.append(Line(label, [run.name for run in group], mean, spread=spread, unrest=unrest))
    return Chart(name, "seeds", title, lines, note="mean over seeds; the band is ± one standard deviation")


def _validated(runs: list[Run], *, of_tasks: bool) -> list[tuple[str, str]]:
    """Pairs of source and metric."""
    tables = (run.evaluations[run.evaluations.split == "validation"] for run in runs)
    pairs = dict.fromkeys(pair for rows in tables for pair in zip(rows.source, rows.metric, strict=True))
    sources = {source for run in runs for source in run.sources}
    return [(source, metric) for source, metric in pairs if (source not in sources) == of_tasks]


def _sources(runs: list[Run], shown: str) -> Iterator[Chart]:
    sources = dict.fromkeys(source for run in runs for source in run.sources)
    if len(sources) < 2:
        return
    for number, source in enumerate(sources):
        yield _with_averaged(f"source_{number}", "sources", f"{source}: {shown.replace('_', ' ')}", runs, shown, source)


def _tasks(runs: list[Run]) -> Iterator[Chart]:
    if not (scores := _validated(runs, of_tasks=True)):
        return
    found: dict[tuple[str, ...], pd.Series] = {}
    for run in runs:
        rows = run.evaluations[run.evaluations.split == "validation"].set_index("step")
        found |= {(run.name, *score): curve for score, curve in rows.groupby(["source", "metric"]).value}
    absent = pd.Series(dtype=float)
    for number, (task, metric) in enumerate(score for score in scores if not score[1].endswith("_stderr")):
        lines = [_line(run, found.get((run.name, task, metric), absent), 0.1) for run in runs]
        if error := (task, f"{metric}_stderr") in scores:
            for run, line in zip(runs, lines, strict=True):
                line.spread = found.get((run.name, task, f"{metric}_stderr"), absent).reindex(line.curve.index)
        yield Chart(f"task_{number}", "tasks", f"{task}: {metric}", lines, note="bars: ± one standard error" * error)
