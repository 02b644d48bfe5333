"""What the report's scripts draw from, as JSON."""

import json
from typing import Any

import numpy as np

from analysis import study, summary
from analysis.chart import Chart, Line
from analysis.results import Experiment, Run


def page_data(experiment: Experiment, charts: list[Chart]) -> dict[str, Any]:
    colours = study.colours(experiment.runs)
    return {
        "name": experiment.name,
        "runs": [_run_data(run, colours[run.name]) for run in experiment.runs],
        "charts": [vars(chart) | {"lines": [_line_data(chart, line) for line in chart.lines]} for chart in charts],
    }


def events(run: Run) -> list[dict[str, Any]]:
    """What is marked on a run's curve of the training loss."""
    ends = summary.interruptions(run.manifest["allocations"])
    found = [(end["last_step"] or 0, "interruption", end["reason"]) for end in ends]
    found += [(rollback["back_to"], "rollback", "rolled back to here") for rollback in run.rollbacks]
    if run.state in ("halved", "diverged", "failed"):
        found.append((run.manifest["step"], "end", run.state))
    return [{"step": step, "kind": kind, "text": text} for step, kind, text in found]


def _run_data(run: Run, colour: str) -> dict[str, Any]:
    return {
        "name": run.name,
        "colour": colour,
        "flopsPerToken": run.manifest["flops_per_token"],
        "clock": {"step": _numbers(run.clock.index, 12)} | {key: _numbers(run.clock[key], 9) for key in run.clock},
        "allocations": run.manifest["allocations"],
        "faults": run.faults,
        "slowNodes": run.slow_nodes,
        "events": events(run),
        "norms": json.dumps(
            {  # as text, which the page parses only for the run that is looked at
                tensor: {
                    "parameters": list(table.index),
                    "steps": _numbers(table.columns, 12),
                    "log10": [_numbers(row, 3) for row in np.log10(table.where(table > 0)).to_numpy()],
                }
                for tensor, table in run.parameter_norms.items()
            },
            separators=(",", ":"),
        ),
    }


def _line_data(chart: Chart, line: Line) -> dict[str, Any]:
    """A mean over runs is left to the page, because the reader chooses the runs."""
    data = {
        key: getattr(line, key) for key in ("label", "runs", "style", "colour", "unrest", "in_legend", "symbol", "tag")
    }
    if line.points:
        return data | {"points": line.points}
    if chart.section == "seeds":
        return data
    data |= {"x": _numbers(line.curve.index, 12), "y": _numbers(line.curve)}
    if line.means is not None:
        data["means"] = {"x": _numbers(line.means.index, 12), "y": _numbers(line.means)}
    if line.spread is not None:
        data["spread"] = _numbers(line.spread, 4)
    return data


def _numbers(values: Any, digits: int = 6) -> list[float | None]:
    """Rounded, so that they are short in JSON, which has no NaN either. The page does not round them again."""
    rounded = (float(f"{value:.{digits}g}") for value in np.asarray(values, dtype=float).tolist())
    return [int(v) if abs(v) < 1e15 and v.is_integer() else v if np.isfinite(v) else None for v in rounded]
