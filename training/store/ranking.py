"""The one figure by which an evaluation is ranked. `analysis/results.py` computes the same from evaluations.csv."""

import math
from typing import Any

from training.errors import UserError
from training.settings.ranking import Ranking

AVERAGED, UNSEEN = "ema_", "unseen_"
# In each evaluation. Those without it were also taken over documents that training has seen, or that are cut off.
METHOD = {"method": 2}


def overall(evaluation: dict[str, Any], metric: str = "loss", *, averaged: bool = False) -> float | None:
    """The mean over the sources, each on the documents that training has not seen. None if it is not finite."""
    values, prefix = {(row["source"], row["metric"]): row["value"] for row in evaluation["rows"]}, AVERAGED * averaged
    figures = [
        values.get((source, prefix + UNSEEN + metric), values.get((source, prefix + metric), math.nan))
        for source, name in values
        if name in ("loss", "prompts")  # a task has neither
    ]
    mean = sum(figures) / len(figures) if figures else evaluation.get("loss")
    return mean if mean is not None and math.isfinite(mean) else None


def cost(evaluation: dict[str, Any], ranking: Ranking, averaged: bool = False) -> float | None:
    """The ranked figure, with the sign that makes lower better. None if it is missing or not finite."""
    rows = [row for row in evaluation["rows"] if row["source"] == ranking.source]
    if ranking.is_task:
        value = next((row["value"] for row in rows if row["metric"] == ranking.metric), None)
    else:
        value = overall({"rows": rows} if ranking.source else evaluation, ranking.metric, averaged=averaged)
    return (-value if ranking.higher_is_better else value) if value is not None and math.isfinite(value) else None


def require_ranked_figure(evaluation: dict[str, Any], ranking: Ranking | None) -> None:
    """Only a measurement shows which metrics a task or an objective has."""
    rows = evaluation["rows"]
    if ranking and not any(row["metric"] == ranking.metric and ranking.source in (None, row["source"]) for row in rows):
        found = [f"{row['source']}/{row['metric']}" for row in rows if not row["metric"].endswith("_stderr")]
        raise UserError(f"evaluation.rank_by: {ranking} is not measured. These are: {', '.join(found[:30])}")
