"""What the terminal shows at the start and at the end of a call."""

import shlex
import signal
import sys

from training.errors import notify
from training.launch import jobs
from training.launch.terminal.board import BOARD
from training.launch.terminal.table import AT_THE_END, at_most, run_table
from training.plan.actions import STAGES, Action
from training.plan.plan import Plan, Planner
from training.plan.publication import vouches_for
from training.plan.without_snakemake import report_so_far
from training.results.status import run_status
from training.store.run.inventory import Inventory

MOST_RUNS_AT_THE_END = 20


def put_on_board(planner: Planner, plan: Plan, only: set[str]) -> None:
    """Until a run's job has something to tell, its line shows what the store holds. An empty `only` means all runs."""
    for name, settings in planner.experiment.runs.items():
        if only and name not in only:
            continue
        run = plan.runs.get(name)
        BOARD.update(name, steps=run.spec.trajectory.steps if run else settings.train.steps)
        if run and sys.stderr.isatty():
            status = run_status(run.stored) | {"message": None}
            BOARD.update(name, **status | ({"state": "pending"} if status["state"] in ("failed", "stopped") else {}))


def relay_queued_jobs(planner: Planner, actions: list[Action]) -> None:
    """Snakemake's Slurm executor leaves their warnings and errors in their logs."""
    for action in (action for action in actions if STAGES[action.stage].queued):
        BOARD.relay_log(planner.results / "logs" / f"{action.id}.log")
        if (mistake := planner.frozen(action).mistake).exists():
            BOARD.say(f"error: {mistake.read_text(encoding='utf-8')}")


def show_outcome(planner: Planner, plan: Plan, only: set[str], wants_report: bool, is_cut_short: bool) -> None:
    """One run's failure must not cost the others their report, so one is written if the rule did not get to it."""
    reports = [action for action in (*plan.goals, *plan.done) if action.stage == "report"]
    is_current = any(vouches_for(planner.results, "report", report.contents) for report in reports)
    folder = planner.results if wants_report and is_current and not _was_left(planner, plan) else None
    if wants_report and not (folder or is_cut_short) and any(spec.job.attempts() for spec in plan.specs):
        folder = report_so_far(planner, [run.spec for run in plan.runs.values()])
    _print_runs([run_status(Inventory(run.spec)) for name, run in plan.runs.items() if name in only or not only])
    if folder:
        print(f"Report: {folder / 'report.html'}")


def _was_left(planner: Planner, plan: Plan) -> bool:
    """Whether the report was stale, and is still the one from before the plan."""
    stale = [planner.receipt(action) for action in plan.goals if action.stage == "report"]
    return any(receipt.stat().st_mtime < (receipt.parents[1] / "stamp").stat().st_mtime for receipt in stale)


def _print_runs(runs: list[dict]) -> None:
    if all(run["state"] == "pending" and not run["step"] for run in runs):
        return
    shown, others = at_most(MOST_RUNS_AT_THE_END, runs)
    print("", *run_table(shown, AT_THE_END), sep="\n")
    if others:
        print(f"{others}; `samerun status` lists them all")
    if failed := [run["run"] for run in runs if run["state"] == "failed"]:
        print(f"`samerun logs {shlex.quote(failed[0])}` shows the log of a run that failed")


def stop_training(planner: Planner) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if live := list(jobs.own_live_jobs(planner.store, planner.member.id, planner.results)):
        notify("saving and stopping the training; press Ctrl-C again to leave without waiting for that")
        jobs.stop(live)
        notify("training is saved and stopped; the same command goes on from there")
