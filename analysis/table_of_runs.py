"""Reads anyone's table of runs, as spreadsheets and people write it."""

import csv
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

MAX_BYTES = 4 << 20
MISSING = ("", "-", "na", "n/a", "#n/a", "nan", "inf", "null", "none")
_SUMMARIES = ("total", "totals", "grand total", "sum", "average", "mean")


class CannotFit(ValueError):
    """The runs do not determine a fit. The message says why, and what to add."""


class Table(NamedTuple):
    path: Path
    delimiter: str
    header_line: int
    header: list[str]
    """As it is written."""
    lines: list[tuple[int, list[str]]]

    def rows(self, wanted: list[str]) -> Iterator[tuple[int, dict[str, str]]]:
        """Each run's line, and its cells under the columns' names in lower case."""
        header = [name.lower() for name in self.header]
        if twice := [name for name in wanted if header.count(name) > 1]:
            raise CannotFit(f"{self.path}:{self.header_line}: there are two columns called {twice[0]}")
        for line, cells in self.lines:
            place = f"{self.path}:{line}"
            if cells[0].startswith("#") and len(cells) != len(header):  # a remark, and not a run called #1
                continue
            if cells[0].lower().rstrip(":") in _SUMMARIES:
                raise CannotFit(f"{place}: {cells[0]} looks like a summary of the runs; remove or rename the line")
            if any(cells[len(header) :]):
                raise CannotFit(f"{place}: more values than columns; quote numbers that contain commas")
            yield line, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))


def find_table(path: Path, is_header: Callable[[list[str]], bool], columns: str) -> Table:
    """A title may stand above the header. `is_header` gets a line in lower case, and `columns` says what it wants."""
    text = _read_text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            lines = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise CannotFit(f"{path}:{reader.line_num}: not a CSV table: {error}") from None
        lines = [(line, cells) for line, cells in lines if any(cells)]
        for index, (line, cells) in enumerate(lines):
            if is_header([cell.lower() for cell in cells]):
                return Table(path, delimiter, line, cells, [each for each in lines[index + 1 :] if each[1] != cells])
    hint = ". For an experiment's own runs, give no file" if "final_validation_loss" in text else ""
    raise CannotFit(f"{path}: no line names the columns {columns}{hint}")


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise CannotFit(f"{path}: larger than {MAX_BYTES >> 20} MB; the table should have one row per run")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CannotFit(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise CannotFit(f"{path}: not UTF-8 text; save it as CSV in UTF-8") from None
