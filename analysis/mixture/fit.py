"""Fits the loss to the shares, and says how well that ranks the runs that it has not seen."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import spearmanr
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, DotProduct, Matern, WhiteKernel
from sklearn.model_selection import KFold, cross_val_predict

from analysis.table_of_runs import CannotFit

FEWEST_RUNS, MOST_RUNS = 8, 2000
RUNS_FOR_THE_KERNEL = 200  # its few constants need no more, and take the cube of this many steps
# A loss falls with the logarithm of a source's share, until there is next to none of it.
NEXT_TO_NONE = 0.003
CHANCE = 0.01


@dataclass(frozen=True)
class MixtureFit:
    shares: pd.DataFrame
    """A row per run, and a column per source."""
    regressor: Any
    rank_correlation: float
    """Spearman's, between each run's loss and what a fit without that run predicts."""
    beats_chance: bool

    def predict(self, shares: np.ndarray) -> np.ndarray:
        return self.regressor.predict(_features(shares))


def fit_mixture(shares: pd.DataFrame, losses: np.ndarray) -> MixtureFit:
    """A Gaussian process: a plane in the shares' logarithms, and a smooth surface for what that leaves."""
    if not FEWEST_RUNS <= len(distinct := shares.drop_duplicates()) <= len(shares) <= MOST_RUNS:
        raise CannotFit(
            f"a mixture is fitted to {FEWEST_RUNS} to {MOST_RUNS:,} runs with different shares, and there are "
            f"{len(distinct) if len(shares) <= MOST_RUNS else len(shares):,}"
        )
    if not np.ptp(losses):
        raise CannotFit("all runs have the same loss, so no mixture is better than another")
    runs = shares.assign(_loss=losses).groupby(list(shares)).mean().reset_index()  # or a seed would predict its twin
    features, losses = _features(runs[list(shares)].to_numpy()), runs["_loss"].to_numpy()
    surface = Matern(np.full(features.shape[1], 2.0), (0.3, 100), nu=2.5)
    # Without these bounds, the search for the constants may settle on taking everything for noise.
    plane, size, noise = ConstantKernel(1, (0.01, 1e4)), ConstantKernel(1, (0.01, 1e4)), WhiteKernel(0.03, (1e-6, 0.5))
    kernel = plane * DotProduct(1, "fixed") + size * surface + noise
    some = np.random.default_rng(0).permutation(len(runs))[:RUNS_FOR_THE_KERNEL]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # that a source does not matter
        tuned = GaussianProcessRegressor(kernel, normalize_y=True).fit(features[some], losses[some])
    regressor = GaussianProcessRegressor(tuned.kernel_, normalize_y=True, optimizer=None)
    # The kernel has seen the runs, so the test is made with one that has not.
    untuned = clone(regressor).set_params(kernel=kernel)
    folds = KFold(
        len(runs) if len(runs) <= 32 else 8, shuffle=True, random_state=0
    )  # a small search can spare only one
    predicted = cross_val_predict(untuned, features, losses, cv=folds)
    test = spearmanr(predicted, losses, alternative="greater")
    return MixtureFit(shares, regressor.fit(features, losses), float(test.statistic), bool(test.pvalue < CHANCE))


def _features(shares: np.ndarray) -> np.ndarray:
    """From 0 for none of a source, to about 2 for nothing else."""
    return np.log1p(shares / NEXT_TO_NONE) / 3
