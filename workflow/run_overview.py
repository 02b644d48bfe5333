"""The runs as the terminal shows them at the start and at the end of a call."""

import shlex

from training.plan.plan import Plan, Planner
from training.results.status import run_status
from training.run.inventory import Inventory
from training.terminal.board import BOARD
from training.terminal.table import AT_THE_END, at_most, run_table

MOST_RUNS_AT_THE_END = 20


def put_on_board(planner: Planner, plan: Plan, only: set[str]) -> None:
    """Until a run's job has something to tell, its line shows what the store holds. An empty `only` means all runs."""
    for name, settings in planner.experiment.runs.items():
        if only and name not in only:
            continue
        run = plan.runs.get(name)
        BOARD.update(name, steps=run.spec.trajectory.steps if run else settings.train.steps)
        if run and BOARD.is_live:
            status = run_status(run.stored) | {"message": None}
            BOARD.update(name, **status | ({"state": "pending"} if status["state"] in ("failed", "stopped") else {}))


def print_outcome(plan: Plan, only: set[str]) -> None:
    runs = [run_status(Inventory(run.spec)) for name, run in plan.runs.items() if name in only or not only]
    if all(run["state"] == "pending" and not run["step"] for run in runs):
        return
    shown, others = at_most(MOST_RUNS_AT_THE_END, runs)
    print("", *run_table(shown, AT_THE_END), sep="\n")
    if others:
        print(f"{others}; `samerun status` lists them all")
    if failed := [run["run"] for run in runs if run["state"] == "failed"]:
        print(f"`samerun logs {shlex.quote(failed[0])}` shows the log of a run that failed")
