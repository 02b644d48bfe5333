"""Makes curves, which are series indexed by step, small enough to draw."""

from itertools import pairwise

import numpy as np
import pandas as pd


def finite(curve: pd.Series) -> pd.Series:
    return curve[np.isfinite(curve.to_numpy(dtype=float))]


def bucket_edges(length: int, buckets: int) -> np.ndarray:
    """Row numbers that cut a curve into even buckets, and finer ones at its start, which a log axis stretches."""
    if length <= buckets:
        return np.arange(length + 1)
    edges = np.concatenate([np.linspace(0, length, buckets + 1), np.geomspace(1, length, buckets // 4)])
    return np.unique(edges.round().astype(int))


def extremes(curve: pd.Series, buckets: int) -> pd.Series:
    """Both ends, and the lowest and highest point of each bucket, so that a spike of a single step survives."""
    curve = finite(curve)
    if len(curve) <= 2 * buckets:
        return curve
    values = curve.to_numpy()
    kept = {0, len(values) - 1}
    for start, end in pairwise(bucket_edges(len(values), buckets)):
        kept |= {start + values[start:end].argmin(), start + values[start:end].argmax()}
    return curve.iloc[sorted(kept)]


def means(curve: pd.Series, buckets: int) -> pd.Series:
    """Each bucket's mean at its mean step. Smoothing starts from these: an average of extremes would be biased."""
    curve = finite(curve)
    if len(curve) <= buckets:
        return curve
    edges = bucket_edges(len(curve), buckets)
    steps, values = (np.add.reduceat(part.to_numpy(), edges[:-1]) / np.diff(edges) for part in (curve.index, curve))
    return pd.Series(values, index=steps)


def mean_and_spread(curves: list[pd.Series]) -> tuple[pd.Series, pd.Series]:
    """The mean and the sample standard deviation, at the longest curve's steps that at least two curves cover."""
    curves = [curve for curve in curves if len(curve)]
    if len(curves) < 2:
        return pd.Series(dtype=float), pd.Series(dtype=float)
    steps = max(curves, key=lambda curve: curve.index[-1]).index
    aligned = [np.interp(steps, curve.index, curve, left=np.nan, right=np.nan) for curve in curves]
    table = pd.DataFrame(np.transpose(aligned), index=steps).dropna(thresh=2)
    return table.mean(axis=1), table.std(axis=1)
