"""`samerun fit`: a scaling law of the experiment's runs, or of anyone's table."""

import json
from argparse import Namespace
from dataclasses import asdict
from typing import Any

import pandas as pd

from analysis.scaling import CannotFit, Fit, fit_law, points_of
from analysis.scaling.table import read_points
from training.cli.common import print_table, published_runs, read_experiment
from training.errors import UserError, listed, notify

BUDGET_RANGE = (1e6, 1e40)


def main(arguments: Namespace) -> None:
    if not all(BUDGET_RANGE[0] <= budget <= BUDGET_RANGE[1] for budget in arguments.flops):
        raise UserError("--flops: must be a number of operations from {:g} to {:g}".format(*BUDGET_RANGE))
    if not arguments.mixture and (arguments.predict or arguments.tokens):
        raise UserError("--predict and --tokens need --mixture")
    try:
        if arguments.mixture:
            from training.cli import fit_mixture  # late: it needs scikit-learn

            return fit_mixture.main(arguments)
        fit = fit_law(_points(arguments))
    except CannotFit as reason:
        raise UserError(str(reason)) from None
    findings = _findings(fit, arguments.flops or list(fit.budgets.values()))
    if arguments.json:
        print(json.dumps(findings, indent=1))
    else:
        _print(findings)


def _points(arguments: Namespace) -> pd.DataFrame:
    if arguments.table:
        points, left_out = read_points(arguments.table)
        if left_out:
            notify(f"warning: {arguments.table}: the lines without a loss are left out: {listed(left_out, 10)}")
        return points
    runs = published_runs(folder := read_experiment(arguments).results)
    if unfinished := sum(run.state != "finished" for run in runs):
        notify(f"warning: {unfinished} of the {len(runs)} runs in {folder} have not finished and are left out")
    return points_of(runs)


def _findings(fit: Fit, budgets: list[float]) -> dict[str, Any]:
    return asdict(fit.law) | {
        "intervals": fit.intervals,
        "points": len(fit.points),
        "mean_error": (fit.points.predicted / fit.points.loss - 1).abs().mean(),
        "best": [{"flops": flops, **fit.best_for(flops), "intervals": fit.intervals_for(flops)} for flops in budgets],
        "held_out": fit.held_out[["parameters", "tokens", "loss", "predicted", "error"]].to_dict("records"),
    }


def _print(findings: dict[str, Any]) -> None:
    print("loss = E + A / parameters^alpha + B / tokens^beta")
    print(f"It misses its {findings['points']} points by {findings['mean_error']:.2%} on average.\n")
    constants = [
        [name, f"{findings[name]:.4g}", "{:.4g} to {:.4g}".format(*interval)]
        for name, interval in findings["intervals"].items()
    ]
    print_table([["constant", "value", "95% interval"], *constants])
    if findings["intervals"]["E"][0] == 0:
        print("These runs do not show where the loss levels off, so far beyond them the law may promise too much.")

    print("\nThe best use of a budget, with 95% intervals:")
    names = ["parameters", "tokens", "loss"]
    best = [
        [f"{row['flops']:.3g}", *("{:.3g} ({:.3g} to {:.3g})".format(row[n], *row["intervals"][n]) for n in names)]
        for row in findings["best"]
    ]
    print_table([["FLOPs", *names], *best])

    if not (held_out := findings["held_out"]):
        print("\nNo run could be held out to test the law, because the smaller models alone do not determine one.")
        return
    errors = [abs(row["error"]) for row in held_out]
    print(
        f"\nA law fitted without the {len(errors)} points of the largest models misses them by "
        f"{sum(errors) / len(errors):.2%} on average, and by {max(errors):.2%} at most:"
    )
    formats = {"parameters": ",.0f", "tokens": ",.0f", "loss": ".4f", "predicted": ".4f", "error": "+.2%"}
    print_table([list(formats), *([format(row[name], spec) for name, spec in formats.items()] for row in held_out)])
