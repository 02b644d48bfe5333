"""The files of a results folder as pandas tables."""

import os
import tempfile
from functools import cached_property
from pathlib import Path

import pandas as pd
import pyarrow.csv

from training.errors import UserError
from training.store.files import read_json

# They are text also where a run or a source is called `1`.
TEXT_COLUMNS = ("run", "split", "source", "metric", "name", "digest", "item", "text")


class Results:
    """A folder such as `results/demo`. It needs neither the settings nor the store, so it may be a copy."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder).absolute()
        if not (index := read_json(self._folder / "experiment.json")):
            raise UserError(f"{folder} is no results folder: it has no experiment.json")
        self._names: list[str] = index["runs"]

    @cached_property
    def runs(self) -> pd.DataFrame:
        """A row per run, as in summary.csv."""
        from analysis.results import read_experiment
        from analysis.summary import write_summary

        with tempfile.TemporaryDirectory() as scratch:  # the folder has none until its plots are drawn
            write_summary(read_experiment(self._folder), Path(scratch, "summary.csv"))
            return _read(Path(scratch, "summary.csv"))

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """A row per run and step."""
        return self.table("metrics")

    @cached_property
    def evaluations(self) -> pd.DataFrame:
        """A row per run, step, split, source and metric."""
        return self.table("evaluations")

    def table(self, name: str) -> pd.DataFrame:
        """The runs' files of this name, such as `probes`, one below the other. The column `run` says whose a row is."""
        file = f"{name.removesuffix('.csv')}.csv"
        paths = {run: self._folder / "runs" / run / file for run in self._names}
        tables = {run: _read(path) for run, path in paths.items() if path.exists()}
        if not tables:
            known = sorted({path.stem for path in self._folder.glob("runs/*/*.csv")})
            raise UserError(f"no run has a table {name}; there are {', '.join(known)}")
        filled = {run: table for run, table in tables.items() if len(table)}  # an empty one would spoil the types
        return pd.concat(filled or tables, names=["run"]).reset_index("run").reset_index(drop=True)


def _read(path: Path) -> pd.DataFrame:
    """pyarrow gives back each float to the last bit, which pandas' own parser does not promise."""
    options = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(TEXT_COLUMNS, "string"))
    table = pyarrow.csv.read_csv(path, convert_options=options)
    empty = [field.name for field in table.schema if pyarrow.types.is_null(field.type)]
    return table.to_pandas().astype(dict.fromkeys(empty, float))
