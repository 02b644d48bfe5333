"""Two settings compared item by item, which gives an interval from a single seed.

Documents differ far more from each other than two runs do on the same one, so the difference is taken on each document.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from analysis.results import read_table

CONFIDENCE = 0.95
FEWEST_ITEMS, MOVED_MOST = 5, 3
COLUMNS = dict.fromkeys(["source", "item", "metric", "text"], "string")
COLUMNS |= dict.fromkeys(["value", "tokens", "bytes"], "double")


class Moved(NamedTuple):
    difference: float
    text: str


@dataclass(frozen=True)
class Difference:
    """B minus A."""

    source: str
    metric: str
    difference: float
    low: float | None
    high: float | None
    """None if there are too few items."""
    items: int
    covers_seeds: bool
    moved_most: list[Moved]

    @property
    def is_clear(self) -> bool:
        return self.low is not None and self.high is not None and (self.low > 0 or self.high < 0)

    @property
    def interval(self) -> str:
        return "too few items" if self.low is None else f"{self.low:+.4f} to {self.high:+.4f}"


def read_items(folder: Path) -> pd.DataFrame:
    return read_table(folder / "items.csv", COLUMNS)


def paired_differences(a: list[pd.DataFrame], b: list[pd.DataFrame], *, by_bytes: bool = False) -> list[Difference]:
    """Each side has a table of items for each of its seeds. Only the items that all have count."""
    tables = [dict(iter(_amounts(table, by_bytes).groupby(["source", "metric"], sort=False))) for table in (*a, *b)]
    return [
        found
        for key in tables[0]
        if all(key in each for each in tables)
        for found in _difference(key, [each[key] for each in tables], len(a))
    ]


def on_common_documents(tables: list[pd.DataFrame], source: str | None, *, by_bytes: bool) -> list[float] | None:
    """Each run's mean loss over the sources. None if all were measured on the same documents, or none has them all."""
    documents = [_amounts(table[table.tokens.notna()], by_bytes).set_index(["source", "item"]) for table in tables]
    documents = [each[each.index.get_level_values("source") == source] if source else each for each in documents]
    common = set.intersection(*(set(each.index) for each in documents))
    is_complete = {name for name, _ in common} == {name for each in documents for name, _ in each.index}
    if not is_complete or all(set(each.index) == common for each in documents):
        return None
    sums = [each[each.index.isin(common)].groupby("source")[["amount", "weight"]].sum() for each in documents]
    return [float((each.amount / each.weight).mean()) for each in sums]


def _amounts(table: pd.DataFrame, by_bytes: bool) -> pd.DataFrame:
    """A source's figure is the sum of `amount` over that of `weight`. A task's items weigh the same."""
    is_text = table.tokens.notna()
    table = table.assign(weight=table.tokens.fillna(1), amount=table.value * table.tokens.fillna(1))
    table["metric"] = table.metric.mask(is_text & by_bytes, "bits_per_byte")
    if by_bytes:
        table["weight"] = table.weight.mask(is_text, table.bytes * np.log(2))
    return table[np.isfinite(table.amount) & (table.weight > 0)]


def _difference(key: Any, tables: list[pd.DataFrame], seeds_of_a: int) -> Iterator[Difference]:
    sums = [table.groupby("item")[["amount", "weight"]].sum() for table in tables]  # copies of a document are one item
    common = sums[0].index
    for each in sums:
        common = common.intersection(each.index)
    if not len(common):
        return
    amounts, weights = (np.array([each.loc[common, column] for each in sums]) for column in ("amount", "weight"))

    def b_minus_a(by_run: np.ndarray) -> np.ndarray:
        return by_run[seeds_of_a:].mean(axis=0) - by_run[:seeds_of_a].mean(axis=0)

    figures = amounts.sum(axis=1) / weights.sum(axis=1)
    difference, sides = float(b_minus_a(figures)), np.split(figures, [seeds_of_a])
    covers_seeds, low, high = min(map(len, sides)) > 1, None, None
    if (count := len(common)) >= FEWEST_ITEMS:
        # The jackknife: how the difference moves when one item is left out.
        without = (amounts.sum(axis=1)[:, None] - amounts) / (weights.sum(axis=1)[:, None] - weights)
        variances = [((count - 1) * b_minus_a(without).var(), count - 1)]
        variances += [(side.var(ddof=1) / len(side), len(side) - 1) for side in sides if covers_seeds]
        reach = margin_of_error(variances)
        low, high = difference - reach, difference + reach
    pull, texts = b_minus_a(amounts / weights) * weights.mean(axis=0), tables[-1].groupby("item").text.first()
    moved = [
        Moved(float(pull[at] / weights[:, at].mean()), texts[common[at]])
        for at in np.argsort(-abs(pull), kind="stable")[:MOVED_MOST]
        if pull[at]
    ]
    yield Difference(key[0], key[1], difference, low, high, count, covers_seeds, moved)


def margin_of_error(variances: list[tuple[float, int]]) -> float:
    """Half the interval for a sum of variances, each with its degrees of freedom (Welch and Satterthwaite)."""
    from scipy.special import stdtrit  # late: a single run's report should not wait for SciPy

    if not (total := sum(variance for variance, _ in variances)):
        return 0.0
    freedom = 1 / sum((variance / total) ** 2 / own for variance, own in variances)
    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2) * np.sqrt(total))
