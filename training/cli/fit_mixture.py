"""`samerun fit --mixture`: the mixture that the experiment's runs, or anyone's table, speak for."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from analysis import study, summary
from analysis.mixture.fit import MixtureFit, fit_mixture
from analysis.mixture.proposal import limits_for, propose
from analysis.mixture.table import read_mixtures
from training.cli.common import print_table, published_runs, read_experiment
from training.errors import UserError, notify
from training.plan.mixture_search import tokens_of


class Search(NamedTuple):
    shares: pd.DataFrame
    losses: np.ndarray
    limits: dict[str, float]
    kind: str = "loss"
    higher_is_better: bool = False


def main(arguments: Namespace) -> None:
    search = _of_table(arguments) if arguments.table else _of_experiment(arguments)
    fit = fit_mixture(search.shares, search.losses)
    mixture = propose(fit, search.limits, higher_is_better=search.higher_is_better)
    findings: dict[str, Any] = {
        "mixture": mixture,
        "predicted": float(fit.predict(np.array([list(mixture.values())]))[0]),
        "rank_correlation": fit.rank_correlation,
        "beats_chance": fit.beats_chance,
        "runs": len(search.losses),
    } | ({"predictions": _predictions(fit, arguments.predict)} if arguments.predict else {})
    if not fit.beats_chance:
        notify(
            "warning: the fit is no better than chance, so do not rely on its mixture. Try more runs, or longer ones"
        )
    if arguments.json:
        print(json.dumps(findings, indent=1))
        return
    print(f"{findings['runs']} runs, with a cross-validated rank correlation of {fit.rank_correlation:.3f}.\n")
    rows = [[name, f"{share:.4f}", f"{min(search.limits.get(name, 1), 1):.4f}"] for name, share in mixture.items()]
    print_table([["source", "share", "at most"], *rows])
    best = search.losses.max() if search.higher_is_better else search.losses.min()
    print(f"\nIts {search.kind} should be {findings['predicted']:.4f}. The best run has {best:.4f}.")
    if not search.limits:
        print("A table does not say how large the sources are, so check how often this repeats each.")
    if arguments.predict:
        print(f"\nFor the rows of {arguments.predict}:", *(f"{each:.4f}" for each in findings["predictions"]), sep="\n")


def _of_table(arguments: Namespace) -> Search:
    if arguments.tokens:
        raise UserError("--tokens: needs the sizes of the sources, which a table does not have")
    shares, losses = read_mixtures(arguments.table)
    if lines := losses.index[losses.isna()].tolist():
        notify(
            f"warning: {arguments.table}: {len(lines)} line(s) without a loss are left out, the first being {lines[0]}"
        )
    return Search(shares[losses.notna()], losses.dropna().to_numpy(), {})


def _of_experiment(arguments: Namespace) -> Search:
    """The largest group of runs that differ in nothing but their mixture and seed."""
    settings = (experiment := read_experiment(arguments)).runs
    runs = max(study.alike_but_for(published_runs(experiment.results), "data.mixture"), key=len)
    runs = [run for run in runs if run.name not in settings or settings[run.name].data.mixture_search != "best"]
    kind, losses = summary.results_of(runs)
    if kind in summary.UNVALIDATED and losses:
        raise UserError("--mixture: the runs have no validation loss, and training losses differ with the mixture")
    runs = [run for run in runs if run.name in losses]
    shares = pd.DataFrame([summary.shares(run) for run in runs]).fillna(0)
    sources = (row for run in runs for row in run.manifest["data"]["sources"] if row["role"] == "train")
    sizes, limits = {row["source"]: row["tokens"] for row in sources}, {}
    if runs:
        longest = max(settings.values(), key=lambda each: (each.data.mixture_search == "best", tokens_of(each) or 0))
        tokens = arguments.tokens or tokens_of(longest) or max(map(summary.tokens, runs))
        limits = limits_for(sizes, tokens, longest.data.max_repeats)
    return Search(shares, np.array([losses[run.name] for run in runs]), limits, kind, summary.higher_is_better(runs))


def _predictions(fit: MixtureFit, path: Path) -> list[float]:
    shares = read_mixtures(path, with_loss=False)[0].rename(columns=str.lower)
    if differing := set(shares) ^ set(names := [name.lower() for name in fit.shares]):
        raise UserError(f"{path}: it needs the same sources as the fit, and only one of them has {min(differing)}")
    return fit.predict(shares[names].to_numpy()).tolist() if len(shares) else []
