"""Runs a plan's actions one after another in this process: for machines without Snakemake, benchmarks and tests."""

import sys
from collections.abc import Collection
from pathlib import Path

from training.errors import notify
from training.launch.actions import FrozenAction
from training.plan.plan import Plan, Planner
from training.results.figures import draw_plots, write_page
from training.results.files import publish
from training.store.run.spec import RunSpec

# Without these, there would be no next plan.
DECIDING = ("fetch", "hash", "restore", "check_length", "halve", "fit_mixture")


def run_without_snakemake(planner: Planner, stages: Collection[str] | None = None) -> Plan:
    """Runs the stale actions, or only those of the given stages, and returns the plan that they were from."""
    planner.open_store()
    said: set[str] = set()
    while True:
        plan = planner.plan()
        for notice in plan.notices:
            if notice not in said:
                notify(notice)
        said.update(plan.notices)
        planner.freeze(plan, sys.executable)
        left_out = {each for each in plan.actions if stages is not None and each.stage not in (*stages, *DECIDING)}
        for action in plan.actions:
            if action.stage in DECIDING and left_out:
                return plan
            if action not in left_out:
                FrozenAction.read(planner.frozen(action).file).carry_out()
        if plan.is_final:
            return plan


def report_so_far(planner: Planner, specs: list[RunSpec]) -> Path:
    """Writes result files and a report of what the store holds now, and says where. It leaves no receipt."""
    planner.open_store()
    folder = publish(specs, planner.experiment.swept)
    draw_plots(folder)
    write_page(folder)
    return folder
