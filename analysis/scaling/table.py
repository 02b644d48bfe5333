"""The points of a scaling law, from anyone's table of runs."""

import math
import re
from pathlib import Path

import pandas as pd

from analysis.scaling.points import COLUMNS
from analysis.table_of_runs import MISSING, CannotFit, find_table

SMALLEST_COUNT = 1000  # anything less is in millions or billions, or has a dot between its thousands
_SUFFIXES = {"K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12}


def read_points(path: Path) -> tuple[pd.DataFrame, list[int]]:
    """The rows, and the numbers of the lines that are left out because they have no loss."""
    table = find_table(path, lambda cells: set(cells) >= set(COLUMNS), "parameters, tokens and loss")
    wanted = [name for name in (*COLUMNS, "flops") if name in map(str.lower, table.header)]
    rows, left_out = [], []
    for line, row in table.rows(wanted):
        if row["loss"].lower() in MISSING:
            left_out.append(line)
        else:
            rows.append([_value(name, row[name], table.delimiter, f"{path}:{line}") for name in wanted])
    return pd.DataFrame(rows, columns=wanted), left_out


def _value(column: str, cell: str, delimiter: str, place: str) -> float:
    try:
        value = float(cell.replace(",", ".")) if column == "loss" else _count(cell, delimiter)
    except ValueError:
        raise CannotFit(f"{place}: {column}: {cell!r:.40} is not a number") from None
    if not 0 < value < math.inf:
        raise CannotFit(f"{place}: {column}: must be a number above 0, not {cell}")
    if column != "loss" and value < SMALLEST_COUNT:
        raise CannotFit(f"{place}: {column}: {cell} is too few; write the whole count, as in 124000000, 124e6 or 124M")
    return value


def _count(cell: str, delimiter: str) -> float:
    """Of `124000000`, `1.24e8`, `124M`, `124,000,000` or `124.000.000`."""
    text = re.sub(r"[\s'’_]", "", cell).upper()
    if factor := _SUFFIXES.get(text[-1:]):
        if re.search(r",\d{3}\D", text):  # 1,300M may be either of two numbers
            raise ValueError(cell)
        return float(text[:-1].replace(",", ".")) * factor
    grouped = re.fullmatch(r"\d{1,3}([,.])\d{3}(\1\d{3})*(?!\1)([,.]\d+)?", text)
    if grouped and (grouped[2] or grouped[3] or grouped[1] == delimiter):
        text = text.replace(grouped[1], "")
    return float(text.replace(",", "."))
