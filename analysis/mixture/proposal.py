"""The mixture that a fit expects to do best, among those that repeat no source too often."""

import numpy as np

from analysis.mixture.fit import MixtureFit
from analysis.table_of_runs import CannotFit

CANDIDATES, BEST_SHARE = 10_000, 0.01
DIGITS = 4
SMALLEST = 10.0**-DIGITS  # so that each source stays one, with its holdout and its part in a trained tokenizer


def limits_for(sizes: dict[str, int], tokens: float, max_repeats: float) -> dict[str, float]:
    """The greatest share of each source, in a run of this many tokens."""
    if max_repeats * sum(sizes.values()) < tokens:
        raise CannotFit(
            f"{tokens:,.0f} tokens go through the sources {tokens / sum(sizes.values()):.3g} times in any mixture. "
            f"Raise data.max_repeats, which is {max_repeats:g}, or train for less"
        )
    return {name: max_repeats * size / tokens for name, size in sizes.items()}


def propose(fit: MixtureFit, limits: dict[str, float], *, higher_is_better: bool = False) -> dict[str, float]:
    """Candidates lie between the mixtures that were tried, where the fit knows most. The best few are averaged."""
    tried, random = fit.shares.to_numpy(), np.random.default_rng(0)
    most = np.array([limits.get(name, 1.0) for name in fit.shares])
    sign, pool = -1 if higher_is_better else 1, tried
    for _ in range(2):  # the second time, between the best of the first
        blends = (
            random.dirichlet([0.5] * 3, CANDIDATES)[:, :, None] * pool[random.integers(len(pool), size=(CANDIDATES, 3))]
        )
        candidates = _within(blends.sum(axis=1).clip(SMALLEST), most)
        pool = candidates[np.argsort(sign * fit.predict(candidates), kind="stable")[: int(BEST_SHARE * CANDIDATES)]]
    return {name: round(float(share), DIGITS + 2) for name, share in zip(fit.shares, pool.mean(axis=0), strict=True)}


def _within(shares: np.ndarray, most: np.ndarray) -> np.ndarray:
    """What a source has above its limit goes to the others, in proportion."""
    shares = shares / shares.sum(axis=1, keepdims=True)
    for _ in most:
        is_full = shares >= most
        free = np.where(is_full, 0, shares)
        room = 1 - (most * is_full).sum(axis=1, keepdims=True)
        shares = np.where(is_full, most, free * room / free.sum(axis=1, keepdims=True).clip(1e-300))
    return shares
