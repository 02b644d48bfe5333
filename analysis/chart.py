"""What a chart consists of. The static figures and the report render the same ones."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal, NamedTuple

import pandas as pd

Section = Literal[
    "reward", "loss", "training", "objective", "probes", "experts", "seeds", "sources", "tasks", "sweeps", "scaling"
]
Scale = Literal["linear", "log"]
Style = Literal["solid", "dashed", "dotted", "points", "rings"]
# A colour always means a run. A line through several runs has this one, and is told from others by its symbol.
NEUTRAL_COLOUR = "#475063"


class Unrest(IntEnum):
    """How wild a line is. The y axis fits the calmest lines of a chart, so a run that exploded flattens no other."""

    CALM = 0
    SPIKED = 1
    BROKEN = 2
    NEVER_SETS_THE_TOP = 3


class Point(NamedTuple):
    """One run's result. Those of a line that have the same `x` are drawn as their mean."""

    run: str
    x: float
    y: float


class Mark(NamedTuple):
    """A run without a final result. Without an earlier one either, it is drawn in a strip above the frame."""

    run: str
    x: float
    fate: str
    y: float | None = None
    step: int | None = None
    """At which `y` was measured."""


@dataclass
class Line:
    label: str
    runs: list[str]
    """The runs that it is made from. Without any it is a guide, such as a fitted law."""
    curve: pd.Series
    means: pd.Series | None = None
    """For a noisy curve: its bucket means."""
    spread: pd.Series | None = None
    """The standard deviation over seeds, or a task's standard error."""
    points: list[Point] = field(default_factory=list)
    style: Style = "solid"
    colour: str | None = None
    """Default: that of its first run."""
    unrest: Unrest = Unrest.CALM
    in_legend: bool = True
    symbol: int = 0
    tag: str = ""
    """Written at its end."""

    @classmethod
    def through(cls, label: str, points: list[Point], style: Style = "solid", symbol: int = 0) -> "Line":
        by_x = pd.Series([point.y for point in points], [point.x for point in points], dtype=float).groupby(level=0)
        runs = [point.run for point in points]
        return cls(label, runs, by_x.mean(), None, by_x.std(), points, style, NEUTRAL_COLOUR, symbol=symbol)


@dataclass
class Chart:
    name: str
    section: Section
    title: str
    lines: list[Line]
    against: str | None = None
    """What is on the x axis; None where that is the step."""
    scale: Scale = "linear"
    ticks: list[tuple[float, str]] = field(default_factory=list)
    """Places on the x axis and their labels. Default: round numbers."""
    marks: list[Mark] = field(default_factory=list)
    note: str = ""
    is_share: bool = False
    """Whether its values cannot leave the range from 0 to 1, and so its axis should not."""
