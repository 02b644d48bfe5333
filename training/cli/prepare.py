"""`samerun prepare`."""

from argparse import Namespace

from training.cli.common import chosen_names, open_planner
from training.plan.actions import PREPARATION
from training.plan.without_snakemake import run_without_snakemake


def main(arguments: Namespace) -> None:
    planner = open_planner(arguments)
    names = chosen_names(planner, arguments.runs)
    planned = run_without_snakemake(planner, PREPARATION).runs
    for name in (name for name in names if name in planned):
        print(planner.folder / "runs" / f"{name}.json")
