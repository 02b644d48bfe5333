"""How far each run is trained for now, given the halvings and the runs that were asked for."""

from collections.abc import Collection
from dataclasses import replace

from training.plan.halving.comparisons import Comparison, Halvings
from training.plan.runs import PlannedRun


def pause_runs(
    runs: dict[str, PlannedRun], halvings: Halvings, chosen: Collection[str]
) -> tuple[dict[str, PlannedRun], list[Comparison]]:
    """Returns the runs with their pauses, and the comparisons that the chosen ones wait for."""
    runs = runs | {
        name: replace(runs[name], spec=runs[name].spec.model_copy(update={"compared_by": losses}))
        for name, losses in halvings.compared_by.items()
    }
    needed = _with_ancestors(runs, chosen)
    awaited = [comparison for comparison in halvings.open if not needed.isdisjoint(comparison.runs)]
    limits, reasons = _limits(runs, halvings)
    goals = {name: limits[name] if name in chosen else run.spec.trajectory.start for name, run in runs.items()}
    if awaited:  # the others keep pace, so that no comparison waits for the whole length of a run that is not in it
        pace = max(comparison.step for comparison in awaited)
        goals = {name: max(min(goal, pace), runs[name].spec.trajectory.start) for name, goal in goals.items()}
        goals |= {name: limits[name] for comparison in awaited for name in comparison.runs}
    for name, run in reversed(runs.items()):
        origin = run.spec.settings.origin
        if origin and goals[name] > run.spec.trajectory.start and not run.stored.is_trained:
            goals[origin.run] = max(goals[origin.run], run.spec.ancestors[0].steps)
    return {name: _paused(run, goals[name], reasons.get(name)) for name, run in runs.items()}, awaited


def _with_ancestors(runs: dict[str, PlannedRun], names: Collection[str]) -> set[str]:
    found = set(names)
    for name, run in reversed(runs.items()):
        if name in found and (origin := run.spec.settings.origin):
            found.add(origin.run)
    return found


def _limits(runs: dict[str, PlannedRun], halvings: Halvings) -> tuple[dict[str, int], dict[str, str]]:
    """The step that the halvings let each run get to, and why, where that is for good."""
    limits = {name: comparison.step for comparison in halvings.open for name in comparison.runs}
    limits |= {name: stop.step for name, stop in halvings.stops.items()}
    reasons = {name: stop.reason for name, stop in halvings.stops.items()}
    for name, run in runs.items():
        trajectory, origin = run.spec.trajectory, run.spec.settings.origin
        limits.setdefault(name, trajectory.steps)
        if origin and limits[origin.run] < run.spec.ancestors[0].steps:
            limits[name] = trajectory.start
            if origin.run in reasons:
                reasons[name] = f"The run that it goes on from, {origin.run}, was stopped by a halving."
        if limits[name] < trajectory.steps and run.stored.is_trained:  # there is nothing left to spare
            limits[name] = trajectory.steps
            reasons.pop(name, None)
    return limits, reasons


def _paused(run: PlannedRun, goal: int, reason: str | None) -> PlannedRun:
    spec, trajectory = run.spec, run.spec.trajectory
    if goal == trajectory.steps or (goal > trajectory.start and run.stored.is_trained):
        return run
    spec = spec.with_branches({goal} - {trajectory.start})
    return replace(run, spec=spec.model_copy(update={"pause_at": goal, "halved": reason}))
