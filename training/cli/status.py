"""`samerun status`."""

import json
import math
import time
from argparse import Namespace
from collections.abc import Iterator

from training.cli.common import chosen_names, open_planner
from training.launch.jobs import outdated_jobs
from training.launch.slurm.queue import QUEUE
from training.launch.terminal.board import BOARD
from training.launch.terminal.table import COLUMNS, Status, run_table
from training.plan.plan import Planner
from training.results.status import run_status
from training.store.bad_nodes import bad_nodes

ENDED = ("finished", "diverged", "halved", "failed", "stopped")
SHORTEST_PAUSE_SECONDS, LONGEST_SILENCE_SECONDS = 2, 300


def main(arguments: Namespace) -> None:
    if arguments.watch:
        _watch(arguments)
    planner = open_planner(arguments)
    runs = _look(planner, arguments.runs)
    if arguments.json:
        print(json.dumps(runs, indent=1))
        return
    _print(runs)
    if (report := planner.results / "report.html").exists():
        print(f"Report: {report}")


def _look(planner: Planner, names: list[str]) -> list[Status]:
    stored = {run.spec.name: run for run in planner.current_runs()}
    runs = []
    for name in chosen_names(planner, names):
        unplanned = {"run": name, "state": "pending", "step": 0, "steps": planner.experiment.runs[name].train.steps}
        run: Status = dict.fromkeys((*COLUMNS, "message")) | (run_status(stored[name]) if name in stored else unplanned)
        if name in stored and run["state"] != "finished":
            nodes = bad_nodes(stored[name].spec.trajectory.lineage).items()
            named = [f"Later jobs leave out node {node}, since {found.why}." for node, found in nodes]
            run["message"] = " ".join(filter(None, [run["message"], *named])) or None
        runs.append(run | {key: None for key in ("loss", "validation_loss") if not math.isfinite(run[key] or 0)})
    specs = [run.spec for run in stored.values()]
    for notice in outdated_jobs(planner.store, planner.member.id, planner.results, specs, planner.launcher):
        BOARD.say(notice)
    return runs


def _print(runs: list[Status]) -> None:
    messages = [f"{run['run']}: {run['message']}" for run in runs if run["message"]]
    print(*run_table(runs, list(COLUMNS)), *messages, sep="\n", flush=True)


def _watch(arguments: Namespace) -> None:
    """Returns when all runs have ended."""
    from rich.console import Console

    from training.launch.terminal.live import can_redraw, live_table

    shown: list[Status] = []
    if can_redraw(console := Console(soft_wrap=True)):
        with live_table(console, lambda: shown):
            for runs in _looks(arguments):
                shown = runs
        return
    printed_at = 0.0
    for runs in _looks(arguments):
        if _states(runs) != _states(shown) or time.monotonic() - printed_at > LONGEST_SILENCE_SECONDS:
            shown, printed_at = runs, time.monotonic()
            _print(runs)
            print(flush=True)


def _looks(arguments: Namespace) -> Iterator[list[Status]]:
    QUEUE.backs_off = True
    while True:
        before = time.process_time()
        runs = _look(open_planner(arguments), arguments.runs)
        if all(run["state"] in ENDED for run in runs):
            return
        yield runs
        # With a large sweep, a look is real work for the login node.
        time.sleep(max(SHORTEST_PAUSE_SECONDS, 10 * (time.process_time() - before)))


def _states(runs: list[Status]) -> list[tuple[str, str | None]]:
    return [(run["state"], run["message"]) for run in runs]
