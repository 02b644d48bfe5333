"""`samerun check --mup`: the size of the activations against the width, with muP and without."""

from argparse import Namespace

import pandas as pd

from analysis.chart import Chart, Line
from analysis.plots import save_figure
from analysis.study import PALETTE
from training.cli.common import open_planner, print_table
from training.errors import UserError
from training.plan.actions import PREPARATION
from training.plan.without_snakemake import run_without_snakemake
from training.trainer.coordinate_check import STEPS, activation_sizes

NAMES = {True: "muP", False: "plain"}


def main(arguments: Namespace) -> None:
    planner = open_planner(arguments)
    if not any(run.model.mup for run in planner.experiment.runs.values()):
        raise UserError("--mup: no run has model.mup; set it to {base_width: N}")
    spec = next(spec for spec in run_without_snakemake(planner, PREPARATION).specs if spec.engine.model.mup)
    sizes = pd.DataFrame(activation_sizes(spec))
    ticks = [(width, str(width)) for width in sorted(set(sizes.width))]
    charts, table = [], [["", *(label for _, label in ticks), "growth"]]
    for (with_mup, activation), rows in sizes.groupby(["with_mup", "activation"], sort=False):
        title = f"{activation}, {NAMES[bool(with_mup)]}"
        lines = [
            Line(f"step {updates}", [], own.set_index("width").rms, colour=PALETTE[number])
            for number, (updates, own) in enumerate(rows.groupby("updates"))
        ]
        charts.append(Chart(title, "sweeps", f"RMS of {title}", lines, "width", "log", ticks))
        last = lines[-1].curve
        table.append([title, *(f"{rms:.3g}" for rms in last), f"{last.iloc[-1] / last.iloc[0]:.2g}x"])
    print(f"Run {spec.name}: the root mean square after {STEPS} steps at lr {spec.settings.optimizer.lr:g}, by width\n")
    print_table(table)
    save_figure(charts, figure := planner.experiment.results / "mup.png")
    print(f"\nUnder muP, no size should grow much with the width.\nFigure: {figure}")
