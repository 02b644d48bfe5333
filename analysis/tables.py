"""The report's tables that have a row for each run."""

from collections.abc import Callable
from typing import Any, NamedTuple

from analysis import summary
from analysis.results import Run
from analysis.text import ABSENT, compact, decimal, percent, scientific, whole


class Cell(NamedTuple):
    value: Any
    """What it is sorted by."""
    text: str
    note: str = ""


Columns = dict[str, dict[str, Cell]]
"""By heading and run."""


def figure_columns(runs: list[Run], figures: dict[str, dict[str, Any]]) -> Columns:
    """Without those that no run has a figure for."""

    def column(key: str, write: Callable[[Any], str] = decimal) -> dict[str, Cell]:
        return {name: Cell(row.get(key), write(row.get(key))) for name, row in figures.items()}

    def validation(key: str) -> dict[str, Cell]:
        cells = column(key)
        for run in runs:
            step = figures[run.name]["final_validation_step"]
            if step and step != run.manifest["steps"] and cells[run.name].text != ABSENT:
                cells[run.name] = cells[run.name]._replace(note=f"step {whole(step)}")
        return cells

    by_bytes, losses, steps = summary.are_compared_by_bytes(runs), column("final_loss"), column("steps", whole)
    for run in runs:
        losses |= {run.name: Cell(None, ABSENT)} if run.is_rewarded else {}
        planned = "" if run.state == "finished" else f" / {whole(run.manifest['steps'])}"
        steps[run.name] = steps[run.name]._replace(text=steps[run.name].text + planned)
    is_sized = len({row["parameters"] for row in figures.values()} - {None}) > 1
    columns = {
        "Validation reward": validation("final_validation_reward"),
        "Training reward": column("final_reward"),
        "Bits per byte": column("bits_per_byte") if by_bytes else {},
        "Loss per token" if by_bytes else "Validation loss": validation("final_validation_loss"),
        "Best validation": column("best_validation_loss"),
        "at step": column("best_validation_step", whole),
        "Training loss": losses,
        "Averaged weights": column("final_ema_loss"),
        "Test loss": column("test_loss"),
        "Test reward": column("test_reward"),
        "Steps": steps,
        "Tokens": column("tokens", compact),
        "Parameters": column("parameters", compact) if is_sized else {},
        "FLOPs": column("flops", scientific) if is_sized else {},
        "Goodput": column("goodput", percent),
    }
    return {heading: cells for heading, cells in columns.items() if any(each.text != ABSENT for each in cells.values())}


def score_columns(runs: list[Run]) -> Columns:
    """At each run's last step: each validation source, if there are several, and each task's scores."""
    columns: Columns = {}
    kind = summary.BITS_PER_BYTE if summary.are_compared_by_bytes(runs) else summary.VALIDATION_LOSS
    for run in runs:
        own = "validation reward" if run.is_rewarded else kind
        scores = {
            f"{name}/{summary.metric_of(run, own)}": each for name, each in summary.final_by_source(run, own).items()
        }
        scores |= summary.task_scores(run)
        for name, value in scores.items():
            if not name.endswith("_stderr"):
                error = decimal(scores.get(f"{name}_stderr"))
                text = decimal(value) if error == ABSENT else f"{decimal(value)} ± {error}"
                columns.setdefault(name, {})[run.name] = Cell(value, text)
    return columns


def data_rows(run: Run) -> list[dict[str, Any]]:
    """The check has counted for all planned steps, and the run may have ended sooner."""
    done = run.manifest["step"] / run.manifest["steps"]
    return [
        row | {key: row[key] * done for key in ("tokens_taken", "epochs")} if row["role"] == "train" else row
        for row in run.manifest["data"]["sources"]
    ]
