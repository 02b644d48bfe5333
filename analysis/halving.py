"""Where each setting of a halving stood at each comparison."""

import statistics
from dataclasses import dataclass

import numpy as np

from analysis import study, summary
from analysis.results import Run
from analysis.text import decimal


@dataclass(frozen=True)
class Standings:
    rule: str
    steps: list[int]
    rows: list[tuple[str, list[str], str]]
    """A setting, its figure and place at each of the steps, and its fate. Those that got furthest come first."""


def standings_of(runs: list[Run]) -> Standings | None:
    if not (entrants := _entrants(runs)):
        return None
    halving, kind = entrants[0].setting("halving"), summary.results_of(entrants)[0]
    if kind in summary.UNVALIDATED:  # no run has finished yet
        kind = summary.VALIDATION_LOSS
    sign, settings = -1 if summary.higher_is_better(entrants) else 1, study.repeats(entrants)
    cells: dict[str, list[str]] = {label: [] for label in settings}
    standing: dict[str, tuple[int, int]] = {}
    for step in halving["at_steps"]:
        figures = {label: _figure(group, kind, step) for label, group in settings.items()}
        for contest in study.alike_in(entrants, halving["within"]):
            names = {run.name for run in contest}
            rivals = [label for label, group in settings.items() if group[0].name in names]
            order = sorted(sign * figures[label] for label in rivals if np.isfinite(figures[label]))
            for label in rivals:
                place = order.index(sign * figures[label]) + 1 if np.isfinite(figures[label]) else None
                cells[label].append(f"{decimal(figures[label])}, place {place} of {len(order)}" if place else "–")
                standing |= {label: (-step, place)} if place else {}
    apart = f" with the same {', '.join(halving['within'])}" if halving["within"] else ""
    if any("compared_by" in run.manifest for run in entrants):
        kind += " on the documents that none has seen"
    rule = (
        f"At each of these steps, the settings{apart} are ranked by their {kind}, and the best "
        f"{100 * halving['keep']:.3g}% go on, rounded up."
    )
    labels = sorted(settings, key=lambda label: standing.get(label, (0, 0)))
    return Standings(rule, halving["at_steps"], [(label, cells[label], _fate(settings[label])) for label in labels])


def _entrants(runs: list[Run]) -> list[Run]:
    """Of one experiment. A run that goes on from an entrant is not compared itself."""
    found = [run for run in runs if run.setting("halving")]
    names = {run.manifest["run"] for run in found}
    return [run for run in found if run.experiment == found[0].experiment and run.setting("from.run") not in names]


def _figure(seeds: list[Run], kind: str, step: int) -> float:
    """A setting that was stopped may have later figures, from steps that it shares."""
    if any(_stopped_at(run) < step for run in seeds):
        return np.nan
    return statistics.fmean(_compared_by(run, kind, step) for run in seeds)


def _compared_by(run: Run, kind: str, step: int) -> float:
    on_common_documents = run.manifest.get("compared_by", {}).get(str(step))
    return summary.curve_of(run, kind).get(step, np.nan) if on_common_documents is None else on_common_documents


def _stopped_at(run: Run) -> float:
    return run.manifest["step"] if run.state == "halved" else np.inf


def _fate(seeds: list[Run]) -> str:
    step = min(map(_stopped_at, seeds))
    return f"stopped at step {step:,}" if np.isfinite(step) else ", ".join(dict.fromkeys(run.fate for run in seeds))
