"""summary.csv, and static figures sized for a column of a paper."""

import math
import multiprocessing
import textwrap
import threading
from pathlib import Path
from typing import Any, get_args

import matplotlib as mpl
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from analysis import study
from analysis.chart import NEUTRAL_COLOUR, Chart, Line, Section
from analysis.charts import TRAINING_CURVES, make_charts
from analysis.ladder import make_ladder
from analysis.results import Experiment, Run, read_experiment
from analysis.summary import write_summary

# Without dates and random ids, the same results give the same files.
FORMATS: dict[str, dict[str, None]] = {"svg": {"Date": None}, "png": {}, "pdf": {"CreationDate": None}}
FIGURES = {"validation_loss", "validation_reward", *get_args(Section), *dict(TRAINING_CURVES.values())}
PANEL_INCHES = (3.5, 2.5)
# How many characters fit side by side under a panel, and along its y axis.
TICK_CHARACTERS, TITLE_CHARACTERS = 48, 36
LINE_STYLES: dict[str, dict] = {
    "solid": {},
    "dashed": {"linestyle": "--", "marker": "", "linewidth": 0.9},
    "dotted": {"linestyle": ":", "marker": ""},
    "points": {"linestyle": "", "marker": "o"},
    "rings": {"linestyle": "", "marker": "o", "markersize": 6, "markerfacecolor": "none", "markeredgewidth": 0.7},
}
MARKS = {"diverged": "x", "blew up": "^", "failed": "s", "halved": "v"}
SYMBOLS = "oDP*phX<>"
STYLE: dict = {
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.grid": True,
    "axes.formatter.limits": (-3, 5),
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.1,
    "lines.markersize": 3,
    "legend.frameon": False,
    "legend.fontsize": 7,
    "legend.handlelength": 1.4,
    "savefig.dpi": 300,
    "svg.hashsalt": "samerun",
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
}


def write_plots(results: Path, experiment: Experiment | None = None) -> None:
    """By default of the experiment in that folder."""
    experiment = experiment or read_experiment(results)
    write_summary(experiment, results / "summary.csv")
    folder = results / "plots"
    folder.mkdir(exist_ok=True)
    figures: dict[str, list[Chart]] = {}
    for chart in make_charts(experiment, make_ladder(experiment.runs)):
        figures.setdefault(chart.name if chart.section in ("reward", "loss", "training") else chart.section, []).append(
            chart
        )
    for earlier in list(folder.iterdir()):
        if earlier.stem in FIGURES and earlier.suffix[1:] in FORMATS:
            earlier.unlink()
    named = list(figures.items())
    if threading.active_count() > 1:  # a fork could copy a lock that another thread holds
        return _save_figures(named, experiment.runs, folder)
    # The user waits for the plots with nothing else running, so a second process draws half of them.
    helper = multiprocessing.get_context("fork").Process(
        target=_save_figures, args=(named[1::2], experiment.runs, folder)
    )
    helper.start()
    _save_figures(named[::2], experiment.runs, folder)
    helper.join()
    if helper.exitcode:
        raise RuntimeError(f"could not draw {', '.join(name for name, _ in named[1::2])} into {folder}")


def save_figure(charts: list[Chart], path: Path) -> None:
    """Of charts that belong to no run."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with mpl.rc_context(STYLE):
        draw_figure(charts, []).savefig(path)


def _save_figures(figures: list[tuple[str, list[Chart]]], runs: list[Run], folder: Path) -> None:
    with mpl.rc_context(STYLE):
        for name, charts in figures:
            figure = draw_figure(charts, runs)
            for extension, metadata in FORMATS.items():
                figure.savefig(folder / f"{name}.{extension}", metadata=metadata)
                figure.set_layout_engine(None)  # Once is enough, and it takes half the time.


def draw_figure(charts: list[Chart], runs: list[Run]) -> Figure:
    """A panel per chart, above one legend."""
    columns = min(len(charts), 2 if len(charts) == 4 else 3)
    rows = math.ceil(len(charts) / columns)
    width, height = columns * PANEL_INCHES[0], rows * PANEL_INCHES[1]
    figure = Figure((width, height), layout="constrained")
    legend: dict[str, Artist] = {}
    for number, chart in enumerate(charts, 1):
        axes = figure.add_subplot(rows, columns, number)
        handles = draw_chart(axes, chart, runs)
        if chart.against is None:
            legend |= handles
        elif len(handles) > 1:
            height = max(height, rows * (PANEL_INCHES[1] + _add_legend_above(axes, handles)))
    figure.set_figheight(height)
    if len(legend) > 1 or (legend and len(runs) > 1):
        per_row = _entries_per_row(legend, width)
        figure.set_figheight(height + 0.15 * math.ceil(len(legend) / per_row))
        figure.legend(list(legend.values()), list(legend), loc="outside lower center", ncols=per_row, columnspacing=1)
    return figure


def _entries_per_row(legend: dict[str, Artist], inches: float) -> int:
    return max(1, int(inches / (0.35 + 0.052 * max(map(len, legend)))))


def _add_legend_above(axes: Axes, handles: dict[str, Artist]) -> float:
    """There it covers no point. Returns its height in inches."""
    per_row = _entries_per_row(handles, PANEL_INCHES[0] - 0.4)
    axes.legend(handles.values(), handles, loc="lower left", bbox_to_anchor=(0, 1.06), ncols=per_row, columnspacing=1)
    return 0.15 * math.ceil(len(handles) / per_row)


def draw_chart(axes: Axes, chart: Chart, runs: list[Run]) -> dict[str, Artist]:
    """Returns the legend's entries."""
    colours = study.colours(runs)
    fates = {run.name: f" ({run.fate})" for run in runs if run.fate in MARKS and chart.against is None}
    handles = {}
    axes.set_xscale(chart.scale)
    for line in chart.lines:
        handle = _draw_line(axes, chart, line, line.colour or colours[line.runs[0]])
        for x, points in study.group_by(line.points, lambda point: point.x).items():
            axes.plot(x, line.curve[x], SYMBOLS[line.symbol % len(SYMBOLS)], color=colours[points[0].run], markersize=4)
        if line.in_legend:
            handles[_literal(line.label) + fates.get(line.label, "")] = handle
    _fit_to_calmest(axes, chart)
    handles |= _draw_marks(axes, chart, colours)
    is_averaged = any(line.means is not None and len(line.means) < len(line.curve) for line in chart.lines)
    notes = [chart.note, "smoothed; faint: the extremes" * is_averaged]
    axes.set_title(textwrap.fill("; ".join(filter(None, notes)), 70), fontsize=6, loc="right", color=NEUTRAL_COLOUR)
    axes.set(xlabel=_literal(chart.against or "Step"), ylabel=_literal(textwrap.fill(chart.title, TITLE_CHARACTERS)))
    if chart.against is None:
        axes.xaxis.set(major_locator=MaxNLocator(5, integer=True), major_formatter=EngFormatter(sep=""))
    elif chart.ticks:
        _label_ticks(axes, chart.ticks)
    elif chart.scale == "log":
        _label_log_axis(axes)
    return handles


def _draw_marks(axes: Axes, chart: Chart, colours: dict[str, str]) -> dict[str, Artist]:
    """Those without a figure stand above the frame, where nothing reads as one."""
    handles: dict[str, Artist] = {}
    for mark in chart.marks:
        above: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False} if mark.y is None else {}
        axes.plot(mark.x, 1.03 if mark.y is None else mark.y, MARKS[mark.fate], color=colours[mark.run], **above)
        label = mark.fate if mark.y is None else f"{mark.fate}, at its last step"
        [handles[label]] = axes.plot([], [], MARKS[mark.fate], color=NEUTRAL_COLOUR)
    return handles


def _fit_to_calmest(axes: Axes, chart: Chart) -> None:
    calmest = min(line.unrest for line in chart.lines)
    calm = [line.curve.max() for line in chart.lines if line.unrest == calmest]
    lowest = min(line.curve.min() for line in chart.lines)
    if len(calm) < len(chart.lines) and (margin := 0.05 * (max(calm) - lowest)):
        axes.set_ylim(lowest - margin, max(calm) + margin)
    if chart.is_share:
        axes.set_ylim(max(axes.get_ylim()[0], -0.03), min(axes.get_ylim()[1], 1.03))


def _label_ticks(axes: Axes, ticks: list[tuple[float, str]]) -> None:
    labels = [label if len(label) <= 24 else f"{label[:11]}…{label[-12:]}" for _, label in ticks]
    # The closest ticks may be half as far apart as even ones.
    is_crowded = 1.5 * len(labels) * max(map(len, labels)) > TICK_CHARACTERS
    slant: dict = {"rotation": 60, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    axes.set_xticks([place for place, _ in ticks], [_literal(label) for label in labels], **slant)
    axes.minorticks_off()


def _label_log_axis(axes: Axes) -> None:
    """Over a short range Matplotlib labels every minor tick, and those labels overlap."""
    low, high = axes.get_xlim()
    multiples = (1, 2, 5) if high < 60 * low else (1,)
    axes.xaxis.set(major_locator=LogLocator(subs=multiples), major_formatter=_short, minor_formatter=NullFormatter())


def _short(value: float, _: int) -> str:
    return f"{value:.3g}".replace("e+0", "e").replace("e+", "e")


def _draw_line(axes: Axes, chart: Chart, line: Line, colour: str) -> Artist:
    curve = line.curve
    if line.means is not None and len(line.means) < len(curve):
        axes.plot(curve, color=colour, alpha=0.2, linewidth=0.5, zorder=1.8)
        curve = line.means
    if line.spread is not None and chart.section == "seeds":
        axes.fill_between(curve.index, curve - line.spread, curve + line.spread, color=colour, alpha=0.2, linewidth=0)
    elif line.spread is not None:
        axes.errorbar(curve.index, curve, line.spread.fillna(0), color=colour, linestyle="none", linewidth=0.7)
    style: dict[str, Any] = {"color": colour, "marker": "o" if len(curve) <= 25 else ""} | LINE_STYLES[line.style]
    style |= {"marker": SYMBOLS[line.symbol % len(SYMBOLS)]} if line.points else {}
    if line.tag:
        axes.annotate(line.tag, (curve.index[-1], curve.iloc[-1]), fontsize=5, ha="right", va="bottom", color=colour)
    return axes.plot(curve.index, curve.to_numpy(), **style)[0]


def _literal(text: str) -> str:
    """Matplotlib reads what stands between dollar signs as a formula."""
    return text.replace("$", r"\$")
