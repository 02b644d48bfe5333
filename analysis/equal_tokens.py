"""Runs of different lengths, at the point at which all had trained on as many tokens."""

from typing import NamedTuple

import numpy as np

from analysis import study, summary
from analysis.results import Run

# Lengths count as different above the first ratio, and two evaluations as level within the second.
LONGER, LEVEL = 1.05, 0.01
TRAINING_WINDOW = 0.1


class AtEqualTokens(NamedTuple):
    tokens: float
    kind: str
    losses: dict[str, float]
    """Empty if there is no such point."""


def differ_in_length(runs: list[Run]) -> bool:
    """Not where tokens are no measure of it, or where the runs have spent one budget of FLOPs on different sizes."""
    if any(run.setting("from") or run.is_rewarded for run in runs) or summary.are_compared_by_bytes(runs):
        return False
    tokens, flops = ([count(run) for run in runs] for count in (summary.tokens, summary.flops))
    return max(tokens) > LONGER * min(tokens) and not max(flops) <= LONGER * min(flops)


def at_equal_tokens(runs: list[Run], kind: str) -> AtEqualTokens:
    """At the last evaluation that all have. Without one, by the training loss, if they have trained on the same."""
    shortest = min(runs, key=summary.tokens)
    curves = {run.name: summary.curve_of(run, kind).dropna() for run in runs}
    places = {run.name: _tokens_at(run, curves[run.name].index) for run in runs}
    for tokens in places[shortest.name][places[shortest.name] > 0][::-1]:
        level = {name: curve[np.isclose(places[name], tokens, rtol=LEVEL)] for name, curve in curves.items()}
        if all(map(len, level.values())):
            return AtEqualTokens(tokens, kind, {name: float(found.iloc[0]) for name, found in level.items()})
    tokens, losses = summary.tokens(shortest), {}
    for run in runs if len(study.group_by(runs, _trained_on)) == 1 else ():
        share = _tokens_at(run, run.means["loss"].index) / tokens
        losses[run.name] = float(run.means["loss"][(share > 1 - TRAINING_WINDOW) & (share <= 1)].mean())
    return AtEqualTokens(tokens, summary.TRAINING_LOSS, losses if np.isfinite([*losses.values()]).all() else {})


def _tokens_at(run: Run, steps: object) -> np.ndarray:
    return np.interp(np.asarray(steps, float), run.clock.index, run.clock.tokens)


def _trained_on(run: Run) -> str:
    return str([run.manifest["fingerprints"]["data"], run.setting("data.mixture"), run.objective])
