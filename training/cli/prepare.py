"""`samerun prepare`."""

from argparse import Namespace

from training.cli.common import chosen_names, open_planner
from training.plan.direct import PREPARATION, run_directly


def main(arguments: Namespace) -> None:
    planner = open_planner(arguments)
    names = chosen_names(planner, arguments.runs)
    run_directly(planner, PREPARATION)
    for name in names:
        print(planner.folder / "runs" / f"{name}.json")
