"""summary.csv, and static figures sized for a column of a paper."""

import math
from pathlib import Path

import matplotlib as mpl
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from analysis import study
from analysis.charts import TRAINING_CURVES, Chart, Line, make_charts
from analysis.results import Run, read_experiment
from analysis.summary import write_summary

# Without dates and random ids, the same results give the same files.
FORMATS: dict[str, dict[str, None]] = {"svg": {"Date": None}, "png": {}, "pdf": {"CreationDate": None}}
FIGURES = {"loss", "validation_loss", "seeds", "sources", "tasks", "sweeps", *dict(TRAINING_CURVES.values())}
PANEL_INCHES = (3.5, 2.5)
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


def write_plots(results: Path) -> None:
    experiment = read_experiment(results)
    write_summary(experiment, results / "summary.csv")
    folder = results / "plots"
    folder.mkdir(exist_ok=True)
    figures: dict[str, list[Chart]] = {}
    for chart in make_charts(experiment):
        figures.setdefault(chart.name if chart.section in ("loss", "training") else chart.section, []).append(chart)
    for earlier in list(folder.iterdir()):
        if earlier.stem in FIGURES and earlier.suffix[1:] in FORMATS:
            earlier.unlink()
    with mpl.rc_context(STYLE):
        for name, charts in figures.items():
            figure = draw_figure(charts, experiment.runs)
            for extension, metadata in FORMATS.items():
                figure.savefig(folder / f"{name}.{extension}", metadata=metadata)
                figure.set_layout_engine(None)  # Once is enough, and it takes half the time.


def draw_figure(charts: list[Chart], runs: list[Run]) -> Figure:
    """A panel per chart, above one legend."""
    columns = min(len(charts), 2 if len(charts) <= 4 else 3)
    rows = math.ceil(len(charts) / columns)
    width, height = columns * PANEL_INCHES[0], rows * PANEL_INCHES[1]
    figure = Figure((width, height), layout="constrained")
    legend: dict[str, Artist] = {}
    for number, chart in enumerate(charts, 1):
        axes = figure.add_subplot(rows, columns, number)
        handles = draw_chart(axes, chart, runs)
        if chart.setting is None:
            legend |= handles
        elif len(handles) > 1:
            axes.legend(handles.values(), handles)
    if legend and len(runs) > 1:
        per_row = max(1, int(width / (0.35 + 0.052 * max(map(len, legend)))))
        figure.set_figheight(height + 0.15 * math.ceil(len(legend) / per_row))
        figure.legend(list(legend.values()), list(legend), loc="outside lower center", ncols=per_row, columnspacing=1)
    return figure


def draw_chart(axes: Axes, chart: Chart, runs: list[Run]) -> dict[str, Artist]:
    """Returns the legend's entries."""
    colours = study.colours(runs)
    diverged = {run.name for run in runs if run.state == "diverged"}
    handles = {}
    for line in chart.lines:
        label = _literal(line.label) + (" (diverged)" if line.runs[0] in diverged else "")
        handles[label] = _draw_line(axes, chart, line, colours[line.runs[0]])
    healthy = [line.curve.max() for line in chart.lines if line.runs[0] not in diverged]
    lowest = min(line.curve.min() for line in chart.lines)
    if chart.ceiling and 0 < len(healthy) < len(chart.lines) and (margin := 0.05 * (max(healthy) - lowest)):
        axes.set_ylim(lowest - margin, max(healthy) + margin)
    axes.set(xlabel=_literal(chart.setting or "Step"), ylabel=_literal(chart.title))
    if chart.setting is None:
        axes.xaxis.set(major_locator=MaxNLocator(5, integer=True), major_formatter=EngFormatter(sep=""))
        return handles
    axes.set_xscale("log" if chart.scale == "log" else "linear")
    positions = range(len(chart.ticks)) if chart.scale == "category" else chart.ticks
    axes.set_xticks(positions, [_literal(label) for label in chart.tick_labels])
    axes.minorticks_off()
    return handles


def _draw_line(axes: Axes, chart: Chart, line: Line, colour: str) -> Artist:
    curve = line.curve
    if line.means is not None and len(line.means) < len(curve):
        axes.plot(curve, color=colour, alpha=0.2, linewidth=0.5, zorder=1.8)
        curve = line.means
    x = [chart.ticks.index(value) for value in curve.index] if chart.scale == "category" else curve.index
    if line.spread is not None and chart.setting:
        axes.errorbar(x, curve, line.spread.fillna(0), color=colour, linestyle="none", linewidth=0.7)
    elif line.spread is not None:
        axes.fill_between(x, curve - line.spread, curve + line.spread, color=colour, alpha=0.2, linewidth=0)
    return axes.plot(x, curve.to_numpy(), color=colour, marker="o" if len(curve) <= 25 else "")[0]


def _literal(text: str) -> str:
    """Matplotlib reads what stands between dollar signs as a formula."""
    return text.replace("$", r"\$")
