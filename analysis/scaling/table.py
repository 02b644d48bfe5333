"""Reads anyone's table of runs, as spreadsheets and people write it."""

import csv
import io
import math
import re
from pathlib import Path

import pandas as pd

from analysis.scaling.points import COLUMNS, CannotFit

MAX_BYTES = 4 << 20
SMALLEST_COUNT = 1000  # anything less is in millions or billions, or has a dot between its thousands
_SUFFIXES = {"K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12}
_SUMMARIES = ("total", "totals", "grand total", "sum", "average", "mean")
_MISSING = ("", "-", "na", "n/a", "#n/a", "nan", "inf", "null", "none")

Line = tuple[int, list[str]]


def read_points(path: Path) -> tuple[pd.DataFrame, list[int]]:
    """The rows, and the numbers of the lines that are left out because they have no loss."""
    delimiter, (header_line, header), lines = _find_table(path)
    wanted = [name for name in (*COLUMNS, "flops") if name in header]
    if twice := [name for name in wanted if header.count(name) > 1]:
        raise CannotFit(f"{path}:{header_line}: there are two columns called {twice[0]}")
    rows, left_out = [], []
    for line, cells in lines:
        if cells[0].startswith("#") and len(cells) != len(header):  # a remark, and not a run called #1
            continue
        if cells[0].lower().rstrip(":") in _SUMMARIES:
            raise CannotFit(f"{path}:{line}: {cells[0]} looks like a summary of the runs; remove or rename the line")
        if any(cells[len(header) :]):
            raise CannotFit(f"{path}:{line}: more values than columns; quote numbers that contain commas")
        row = dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
        if row["loss"].lower() in _MISSING:
            left_out.append(line)
        else:
            rows.append([_value(name, row[name], delimiter, f"{path}:{line}") for name in wanted])
    return pd.DataFrame(rows, columns=wanted), left_out


def _find_table(path: Path) -> tuple[str, Line, list[Line]]:
    """The delimiter, the header and the lines below it. A title may stand above the header."""
    text = _read_text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            lines = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise CannotFit(f"{path}:{reader.line_num}: not a CSV table: {error}") from None
        lines = [(line, cells) for line, cells in lines if any(cells)]
        for index, (line, cells) in enumerate(lines):
            if set(header := [cell.lower() for cell in cells]) >= set(COLUMNS):
                return delimiter, (line, header), [each for each in lines[index + 1 :] if each[1] != cells]
    hint = ". For an experiment's own runs, give no file" if "final_validation_loss" in text else ""
    raise CannotFit(f"{path}: no line names the columns parameters, tokens and loss{hint}")


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise CannotFit(f"{path}: larger than {MAX_BYTES >> 20} MB; the table should have one row per run")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CannotFit(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise CannotFit(f"{path}: not UTF-8 text; save it as CSV in UTF-8") from None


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
