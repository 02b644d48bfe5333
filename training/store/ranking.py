"""The one figure by which an evaluation is ranked. `analysis/results.py` computes the same from evaluations.csv."""

import math
from typing import Any

AVERAGED, UNSEEN = "ema_", "unseen_"
# In each evaluation. Those without it were also taken over documents that training has seen, or that are cut off.
METHOD = {"method": 2}


def overall(evaluation: dict[str, Any], metric: str = "loss", *, averaged: bool = False) -> float | None:
    """The mean over the sources, each on the documents that training has not seen. None if it is not finite."""
    values, prefix = {(row["source"], row["metric"]): row["value"] for row in evaluation["rows"]}, AVERAGED * averaged
    figures = [
        values.get((source, prefix + UNSEEN + metric), values.get((source, prefix + metric), math.nan))
        for source, name in values
        if name == "loss"
    ]
    mean = sum(figures) / len(figures) if figures else evaluation.get("loss")
    return mean if mean is not None and math.isfinite(mean) else None
