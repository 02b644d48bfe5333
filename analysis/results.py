"""Reads an experiment's result files. A long run is thinned at once, so memory holds one full run at a time."""

import csv
import json
from dataclasses import dataclass, field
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
NO_PARTS = (*METRICS, "perplexity", "batch", "digest")  # any other column is the objective's
EVALUATIONS = {"step": "int64", "split": "string", "source": "string", "metric": "string", "value": "double"}
NORMS = {"step": "int64", "parameter": "string", "tensor": "string", "mean": "double", "l2": "double"}
PROBES = {"step": "int64", "name": "string", "value": "double"}
EXPERTS = {"step": "int64"} | dict.fromkeys(["balancing_loss", "max_load", "min_load"], "double")
ABANDONED = {"rollback": "int64", "step": "int64", "loss": "double", "grad_norm": "double"}
# What an evaluation's means are taken over: tokens, pairs of answers, or prompts.
COUNTS = ("tokens", "pairs", "prompts")
UNSEEN = "unseen_"
NORM_COLUMNS, FEWEST_BUCKETS = 40, 60
# A loss is above the first one if it is a tenth higher, and also by this many of its usual changes from step to step.
LEAST_RISE, RISE_OVER_NOISE = 1.1, 4
# A spike is this many times higher again.
SPIKED = 2
# All runs share this many buckets per curve, which bounds the report's size.
BUCKETS_IN_ALL = 12_000


@dataclass
class Run:
    name: str
    folder: Path
    manifest: dict[str, Any]
    buckets: int
    curves: dict[str, pd.Series]
    """The extremes of each of `CURVES` and `parts`, and of `weight_norm` if it was monitored."""
    means: dict[str, pd.Series]
    """The bucket means of each of `NOISY_CURVES` and `parts`."""
    parts: list[str]
    """The columns that the objective adds to metrics.csv."""
    final_loss: float
    ends_above_start: bool
    spiked: bool
    clock: pd.DataFrame
    """Tokens and seconds of training so far, by step, from step 0 to the last."""
    evaluations: pd.DataFrame
    parameter_norms: dict[str, pd.DataFrame]
    """For `weight` and `gradient`: mean absolute values, parameters by steps."""
    probes: dict[str, pd.Series]
    experts: dict[str, pd.Series]
    abandoned: dict[int, pd.DataFrame]
    """By the number of the rollback: the steps that it abandoned."""
    samples: list[dict[str, Any]]
    experiment: str = ""
    """Set only where experiments are compared."""
    _means: dict[tuple[str, str], pd.Series] = field(default_factory=dict, init=False)

    @property
    def state(self) -> str:
        return self.manifest["state"]

    @property
    def fate(self) -> str:
        """Its state, or `blew up` if it finished with a loss that is finite, but above the one that it began with."""
        return "blew up" if self.state == "finished" and self.ends_above_start else self.state

    @property
    def is_broken(self) -> bool:
        return self.fate in ("diverged", "blew up")

    @property
    def rollbacks(self) -> list[dict[str, Any]]:
        return self.manifest.get("rollbacks") or []

    @property
    def faults(self) -> list[dict[str, Any]]:
        """What failed audits have found."""
        return self.manifest.get("audits", {}).get("faults", [])

    @property
    def slow_nodes(self) -> list[dict[str, Any]]:
        return self.manifest.get("slow_nodes", [])

    @cached_property
    def validation(self) -> pd.Series:
        return self.loss("validation")

    @property
    def is_rewarded(self) -> bool:
        """Whether it learns by reward. Its loss then says nothing of the model."""
        return self.setting("objective.name") == "grpo"

    @cached_property
    def sources(self) -> list[str]:
        """Those that it was validated on. Whatever else has validation figures is a task."""
        rows = self.evaluations
        return list(rows.source[(rows.split == "validation") & rows.metric.isin(["loss", "prompts"])].unique())

    @property
    def objective(self) -> dict[str, Any] | None:
        """Its settings. None for the plain cross-entropy."""
        objective = self.setting("objective") or {}
        is_plain = objective.get("name", "cross_entropy") == "cross_entropy" and not objective.get("z_loss")
        return None if is_plain else objective

    @cached_property
    def settings(self) -> dict[str, Any]:
        return flatten(self.manifest["config"])

    def setting(self, key: str) -> Any:
        """The value under a dotted key, which may be a whole section. None if the run has no such setting."""
        value = self.manifest["config"]
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return self.settings.get(key, value)

    def loss(self, split: str, metric: str = "loss") -> pd.Series:
        """By step, the mean of `by_source`. NaN where any source's is; a step that lacks a source is left out."""
        if (split, metric) not in self._means:
            figures = self.by_source(split, metric).groupby("step")
            mean = figures.mean().where(figures.count() == figures.size())
            self._means[split, metric] = mean[figures.size() == figures.size().max()]
        return self._means[split, metric]

    def of_source(self, source: str, metric: str) -> pd.Series:
        """By step, a validation figure of one source or task."""
        figures = self.by_source("validation", metric)
        return figures[figures.index.get_level_values("source") == source].droplevel("source")

    def by_source(self, split: str, metric: str = "loss") -> pd.Series:
        """By step and source. Where training has seen a part of a source, the figure is that of the other part."""
        rows = self.evaluations[self.evaluations.split == split].set_index(["step", "source"])
        unseen = f"ema_{UNSEEN}{metric.removeprefix('ema_')}" if metric.startswith("ema_") else UNSEEN + metric
        figures = pd.concat([rows.value[rows.metric == name] for name in (metric, unseen)])
        return figures[~figures.index.duplicated(keep="last")]


@dataclass
class Experiment:
    name: str
    runs: list[Run]
    swept: list[str]


def read_experiment(results: Path, other_runs: int = 0) -> Experiment:
    """`other_runs` are shown beside these, and so take their share of the report's size."""
    index = read_versioned(results / "experiment.json")
    buckets = int(np.clip(BUCKETS_IN_ALL // max(len(index["runs"]) + other_runs, 1), FEWEST_BUCKETS, 2000))
    runs = [read_run(results / "runs" / name, buckets) for name in index["runs"]]
    return Experiment(index["name"], runs, index["swept"])


def read_together(folders: dict[str, Path]) -> Experiment:
    """Several experiments as one, in which a run is called `EXPERIMENT/RUN`."""
    counts = {name: len(read_versioned(folder / "experiment.json")["runs"]) for name, folder in folders.items()}
    runs, swept = [], []
    for name, folder in folders.items():
        experiment = read_experiment(folder, sum(counts.values()) - counts[name])
        for run in experiment.runs:
            run.name, run.experiment = f"{name}/{run.name}", name
        runs += experiment.runs
        swept += experiment.swept
    return Experiment(" vs ".join(folders), runs, list(dict.fromkeys(swept)))


def read_run(folder: Path, buckets: int) -> Run:
    manifest = read_versioned(folder / "manifest.json")
    parts = [name for name in read_header(folder / "metrics.csv") if name not in NO_PARTS]
    metrics = read_table(folder / "metrics.csv", METRICS | dict.fromkeys(parts, "double")).set_index("step")
    if manifest["hardware"].get("device") == "cpu":  # stored figures of a CPU rest on a peak that did not hold
        metrics["mfu"] = np.nan
    evaluations = read_table(folder / "evaluations.csv", EVALUATIONS)
    norms = read_table(folder / "norms.csv", NORMS)
    probes = read_table(folder / "probes.csv", PROBES).set_index("step").groupby("name", sort=False).value
    experts = read_table(folder / "experts.csv", EXPERTS).set_index("step")
    abandoned = read_table(folder / "abandoned.csv", ABANDONED).set_index("step").groupby("rollback")
    weight_norm = norms[(norms.parameter == "total") & (norms.tensor == "weight")].set_index("step").l2
    full = {name: metrics[name] for name in (*CURVES, *parts)} | {"weight_norm": weight_norm}
    ceiling = np.inf if "groups_without_spread" in parts else starting_ceiling(metrics.loss)  # not under grpo
    end = metrics.loss.tail(max(5, len(metrics) // 10)).median()
    samples = folder / "samples.json"
    return Run(
        name=manifest["run"],
        folder=folder,
        manifest=manifest,
        buckets=buckets,
        curves={name: curves.extremes(curve, buckets) for name, curve in full.items()},
        means={name: curves.means(metrics[name], buckets) for name in (*NOISY_CURVES, *parts)},
        parts=parts,
        final_loss=last(metrics.loss),
        ends_above_start=bool(end > ceiling),
        spiked=bool(metrics.loss.max() > SPIKED * ceiling),
        clock=clock(metrics, buckets),
        evaluations=evaluations.drop_duplicates(["step", "split", "source", "metric"], keep="last"),
        parameter_norms=parameter_norms(norms[norms.parameter != "total"], min(NORM_COLUMNS, buckets // 6)),
        probes={str(name): curves.extremes(values, buckets // 4) for name, values in probes},
        experts={str(name): curves.extremes(values, buckets // 4) for name, values in experts.items()},
        abandoned={int(number): rows for number, rows in abandoned},
        samples=json.loads(samples.read_bytes()) if samples.exists() else [],
    )


def starting_ceiling(loss: pd.Series) -> float:
    """A loss above this is worse than the untrained model's. Only the first step shows that: the second may explode."""
    if len(values := curves.finite(loss).to_numpy()) < 2 or values[0] <= 0:
        return np.inf
    changes = np.abs(np.diff(np.log(values[values > 0])))
    noise = np.median(changes) if len(changes) else 0
    return values[0] * max(LEAST_RISE, np.exp(RISE_OVER_NOISE * noise))


class Unreadable(ValueError):
    """A result file is not one that this version can show. The message names it."""


def read_versioned(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise Unreadable(f"{path} is missing") from None
    except ValueError as error:
        raise Unreadable(f"{path} is damaged: {error}") from None
    if content.get("format") != FORMAT:
        raise Unreadable(f"{path} has format {content.get('format')}, and this version of samerun reads {FORMAT}")
    return content


def read_header(path: Path) -> list[str]:
    if not path.exists():
        return []
    with path.open(encoding="utf-8-sig", newline="") as file:
        return next(csv.reader(file), [])


def read_table(path: Path, columns: dict[str, str]) -> pd.DataFrame:
    """The named columns; none of its rows if the file is absent. A line that is still being written is left out."""
    schema = pa.schema([(name, pa.type_for_alias(kind)) for name, kind in columns.items()])
    content = path.read_bytes() if path.exists() else b""
    if not (end := content.rfind(b"\n") + 1):
        return schema.empty_table().to_pandas()
    options = pyarrow.csv.ConvertOptions(
        column_types=schema, include_columns=schema.names, include_missing_columns=True
    )
    try:
        return pyarrow.csv.read_csv(pa.py_buffer(content)[:end], convert_options=options).to_pandas()
    except pa.ArrowInvalid as error:
        raise Unreadable(f"{path} is damaged: {error}") from None


def clock(metrics: pd.DataFrame, buckets: int) -> pd.DataFrame:
    table = pd.DataFrame({"tokens": metrics.tokens_seen.ffill(), "seconds": metrics.step_seconds.fillna(0).cumsum()})
    start = pd.DataFrame({"tokens": 0.0, "seconds": 0.0}, index=[0])
    return pd.concat([start, table.iloc[curves.bucket_edges(len(table), buckets)[1:] - 1]]).fillna(0)


def parameter_norms(norms: pd.DataFrame, columns: int) -> dict[str, pd.DataFrame]:
    """A column holds the highest value of the steps up to its own, since the column before."""
    steps = np.unique(norms.step)
    ends = steps[np.unique(np.linspace(len(steps) - 1, 0, min(len(steps), columns)).round().astype(int))]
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
