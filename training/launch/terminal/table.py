"""The table of runs, as lines of text."""

from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

Status = dict[str, Any]
"""Where a run stands, with the keys of `samerun status --json`."""

COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "run": ("run", str),
    "state": ("state", str),
    "step": ("step", str),
    "steps": ("steps", str),
    "job_id": ("job_id", str),
    "loss": ("loss", "{:.4f}".format),
    "eta_seconds": ("time left", lambda seconds: str(timedelta(seconds=round(seconds)))),
    "validation_loss": ("validation", "{:.4f}".format),
    "reward": ("reward", "{:.4f}".format),
    "validation_reward": ("validation reward", "{:.4f}".format),
    "tokens_per_second": ("tokens/s", "{:,.0f}".format),
}
REWARDS = ("reward", "validation_reward")  # shown only where a run has them
AT_THE_END = ("run", "state", "step", "steps", "loss", "validation_loss", *REWARDS)
WHILE_TRAINING = (*AT_THE_END, "tokens_per_second", "eta_seconds")
# Where there is no room for all runs, these are shown first.
NOTEWORTHY = ("failed", "running", "starting", "diverged", "unknown", "queued", "stopped", "waiting")


def cell(status: Status, key: str) -> str:
    return "-" if status.get(key) is None else COLUMNS[key][1](status[key])


def aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(text.ljust(width) for text, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def run_table(runs: Sequence[Status], keys: Sequence[str]) -> list[str]:
    """A line of titles, and a line for each run."""
    keys = [key for key in keys if key not in REWARDS or any(run.get(key) is not None for run in runs)]
    return aligned([[COLUMNS[key][0] for key in keys], *([cell(run, key) for key in keys] for run in runs)])


def at_most(count: int, runs: Sequence[Status]) -> tuple[list[Status], str]:
    """The most noteworthy runs in their own order, and a line about the others, which is empty if there are none."""
    rank = {state: place for place, state in enumerate(NOTEWORTHY)}
    ranked = sorted(range(len(runs)), key=lambda place: rank.get(runs[place]["state"], len(rank)))
    others = Counter(runs[place]["state"] for place in ranked[count:])
    counts = ", ".join(f"{number} {state}" for state, number in others.items())
    return [runs[place] for place in sorted(ranked[:count])], f"and {others.total()} more: {counts}" if others else ""
