"""Reads an experiment's result files. A long run is thinned at once, so memory holds one full run at a time."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from analysis import curves

FORMAT = 1
NOISY_CURVES = ("loss", "grad_norm", "tokens_per_second", "mfu")
CURVES = ("lr", *NOISY_CURVES)
METRICS = {"step": "int64"} | dict.fromkeys([*CURVES, "tokens_seen", "step_seconds"], "double")
EVALUATIONS = {"step": "int64", "split": "string", "source": "string", "metric": "string", "value": "double"}
NORMS = {"step": "int64", "parameter": "string", "tensor": "string", "mean": "double", "l2": "double"}
NORM_COLUMNS = 40
# All runs share this many buckets per curve, which bounds the report's size.
BUCKETS_IN_ALL = 12_000


@dataclass
class Run:
    name: str
    manifest: dict[str, Any]
    buckets: int
    curves: dict[str, pd.Series]
    """The extremes of each of `CURVES`, and of `weight_norm` if it was monitored."""
    means: dict[str, pd.Series]
    """The bucket means of each of `NOISY_CURVES`."""
    final_loss: float
    clock: pd.DataFrame
    """Tokens and seconds of training so far, by step, from step 0 to the last."""
    evaluations: pd.DataFrame
    parameter_norms: dict[str, pd.DataFrame]
    """For `weight` and `gradient`: mean absolute values, parameters by steps."""
    samples: list[dict[str, Any]]

    @property
    def state(self) -> str:
        return self.manifest["state"]

    @cached_property
    def settings(self) -> dict[str, Any]:
        return flatten(self.manifest["config"])

    def setting(self, key: str) -> Any:
        """The value under a dotted key, which may be a whole section. None if the run has no such setting."""
        value = self.manifest["config"]
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return self.settings.get(key, value)

    def loss(self, split: str) -> pd.Series:
        """The loss per token over all sources, by step. NaN where that of any source is."""
        rows = self.evaluations[self.evaluations.split == split].set_index(["step", "source"])
        losses = rows.value[rows.metric == "loss"]
        tokens = rows.value[rows.metric == "tokens"].reindex(losses.index).fillna(1)
        weighted = (losses * tokens).where(tokens > 0, 0).groupby("step")
        return (weighted.sum() / tokens.groupby("step").sum()).where(weighted.count() == weighted.size())


@dataclass
class Experiment:
    name: str
    runs: list[Run]
    swept: list[str]


def read_experiment(results: Path) -> Experiment:
    index = read_versioned(results / "experiment.json")
    buckets = int(np.clip(BUCKETS_IN_ALL // max(len(index["runs"]), 1), 100, 2000))
    runs = [read_run(results / "runs" / name, buckets) for name in index["runs"]]
    return Experiment(index["name"], runs, index["swept"])


def read_run(folder: Path, buckets: int) -> Run:
    metrics = read_table(folder / "metrics.csv", METRICS).set_index("step")
    evaluations = read_table(folder / "evaluations.csv", EVALUATIONS)
    norms = read_table(folder / "norms.csv", NORMS)
    weight_norm = norms[(norms.parameter == "total") & (norms.tensor == "weight")].set_index("step").l2
    full = {name: metrics[name] for name in CURVES} | {"weight_norm": weight_norm}
    samples = folder / "samples.json"
    manifest = read_versioned(folder / "manifest.json")
    return Run(
        name=manifest["run"],
        manifest=manifest,
        buckets=buckets,
        curves={name: curves.extremes(curve, buckets) for name, curve in full.items()},
        means={name: curves.means(metrics[name], buckets) for name in NOISY_CURVES},
        final_loss=last(metrics.loss),
        clock=clock(metrics, buckets),
        evaluations=evaluations.drop_duplicates(["step", "split", "source", "metric"], keep="last"),
        parameter_norms=parameter_norms(norms[norms.parameter != "total"]),
        samples=json.loads(samples.read_bytes()) if samples.exists() else [],
    )


def read_versioned(path: Path) -> dict[str, Any]:
    content = json.loads(path.read_bytes())
    if content.get("format") != FORMAT:
        raise ValueError(f"{path} has format {content.get('format')}, and this version of samerun reads {FORMAT}")
    return content


def read_table(path: Path, columns: dict[str, str]) -> pd.DataFrame:
    """The named columns; none of its rows if the file is absent. A line that is still being written is left out."""
    schema = pa.schema([(name, pa.type_for_alias(kind)) for name, kind in columns.items()])
    content = path.read_bytes() if path.exists() else b""
    if not (end := content.rfind(b"\n") + 1):
        return schema.empty_table().to_pandas()
    options = pyarrow.csv.ConvertOptions(
        column_types=schema, include_columns=schema.names, include_missing_columns=True
    )
    return pyarrow.csv.read_csv(pa.py_buffer(content)[:end], convert_options=options).to_pandas()


def clock(metrics: pd.DataFrame, buckets: int) -> pd.DataFrame:
    table = pd.DataFrame({"tokens": metrics.tokens_seen.ffill(), "seconds": metrics.step_seconds.fillna(0).cumsum()})
    start = pd.DataFrame({"tokens": 0.0, "seconds": 0.0}, index=[0])
    return pd.concat([start, table.iloc[curves.bucket_edges(len(table), buckets)[1:] - 1]]).fillna(0)


def parameter_norms(norms: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """A column holds the highest value of the steps up to its own, since the column before."""
    steps = np.unique(norms.step)
    ends = steps[np.unique(np.linspace(len(steps) - 1, 0, min(len(steps), NORM_COLUMNS)).round().astype(int))]
    norms = norms.assign(step=ends[np.searchsorted(ends, norms.step)])
    return {
        str(tensor): rows.pivot_table("mean", "parameter", "step", aggfunc="max", sort=False).sort_index(axis=1)
        for tensor, rows in norms.groupby("tensor")
    }


def last(curve: pd.Series) -> float:
    return float(curve.iloc[-1]) if len(curve) else np.nan


def flatten(section: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in section.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat
