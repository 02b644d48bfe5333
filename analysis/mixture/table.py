"""Mixtures and their losses, from anyone's table of runs."""

import math
from pathlib import Path

import pandas as pd

from analysis.table_of_runs import MISSING, CannotFit, find_table

SHARE = "share."
ROUNDING = 0.03  # by which a row's shares may miss 1


def read_mixtures(path: Path, *, with_loss: bool = True) -> tuple[pd.DataFrame, pd.Series]:
    """The shares and the losses, by line. A run without a loss has NaN."""

    def is_header(cells: list[str]) -> bool:
        return sum(cell.startswith(SHARE) for cell in cells) > 1 and ("loss" in cells or not with_loss)

    table = find_table(path, is_header, "share.NAME, for two sources or more" + ", and loss" * with_loss)
    columns = {name.lower(): name[len(SHARE) :] for name in table.header if name.lower().startswith(SHARE)}
    shares, losses = {}, {}
    for line, row in table.rows([*columns, "loss"]):
        values = [_number(row[column] or "0", f"{path}:{line}: {column}") for column in columns]
        if min(values) < 0:
            raise CannotFit(f"{path}:{line}: a share cannot be below 0")
        if min(abs(sum(values) / whole - 1) for whole in (1, 100)) > ROUNDING:
            raise CannotFit(f"{path}:{line}: the shares add up to {sum(values):.4g}, and not to 1 or to 100")
        shares[line] = [value / sum(values) for value in values]
        has_loss = with_loss and row["loss"].lower() not in MISSING
        losses[line] = _number(row["loss"], f"{path}:{line}: loss") if has_loss else math.nan
    return pd.DataFrame(list(shares.values()), list(shares), list(columns.values()), float), pd.Series(
        losses, dtype=float
    )


def _number(cell: str, place: str) -> float:
    try:
        if math.isfinite(value := float(cell.removesuffix("%").replace(",", "."))):
            return value
    except ValueError:
        pass
    raise CannotFit(f"{place}: {cell!r:.40} is not a number")
