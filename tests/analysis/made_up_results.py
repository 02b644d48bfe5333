"""Writes result folders with made-up but plausible curves, for the tests and the benchmark of the report."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

TOKENS_PER_STEP = 4096


def write_experiment(results: Path, runs: list[str], swept: tuple[str, ...] = (), name: str = "study") -> None:
    results.mkdir(parents=True, exist_ok=True)
    (results / "experiment.json").write_text(json.dumps({"format": 1, "name": name, "runs": runs, "swept": swept}))


def write_run(
    results: Path,
    name: str,
    *,
    steps: int = 200,
    lr: float = 6e-4,
    seed: int = 1,
    spike_at: int | None = None,
    evaluations: int = 5,
    parameters: int = 6,
    **manifest: Any,
) -> Path:
    """Further keywords replace entries of the manifest. A run whose `state` is `diverged` blows up at its end."""
    folder = results / "runs" / name
    folder.mkdir(parents=True)
    random = np.random.default_rng([seed, int(lr * 1e6)])
    step = np.arange(1, steps + 1)
    trend = (
        2.4 + 0.1 * np.log(lr / 1e-3) ** 2 + random.normal(0, 0.03) + 6 / (1 + 40 * np.arange(steps + 1) / (steps or 1))
    )
    loss = trend[1:] + random.normal(0, 0.05, steps)
    if spike_at:
        loss[spike_at - 1] = 9.75
    if manifest.get("state") == "diverged":
        loss[-6:] = [12, 80, 900, 4e4, np.inf, np.nan]
    seconds = random.normal(0.5, 0.01, steps)
    metrics = {
        "step": step,
        "loss": loss,
        "lr": lr * np.minimum(10 * step / (steps or 1), 0.55 + 0.45 * np.cos(np.pi * step / (steps or 1))),
        "grad_norm": loss / 4 * random.lognormal(0, 0.1, steps),
        "tokens_seen": step * TOKENS_PER_STEP,
        "step_seconds": seconds,
        "tokens_per_second": TOKENS_PER_STEP / seconds,
        "perplexity": np.exp(np.minimum(loss, 50)),
        "mfu": pa.nulls(steps, pa.float64()),
        "batch": step,
    }
    pyarrow.csv.write_csv(pa.table(metrics), folder / "metrics.csv")
    evaluated = np.linspace(0, steps, evaluations if steps else 0).astype(int).tolist()
    _write_evaluations(folder, {at: trend[at] for at in evaluated})
    if steps:
        _write_norms(folder, evaluated[1:], parameters, random)
        samples = [{"step": at, "prompt": "To be, or", "text": f" not to be, at step {at}"} for at in evaluated]
        (folder / "samples.json").write_text(json.dumps(samples))
    (folder / "manifest.json").write_text(json.dumps(_manifest(name, steps, lr, seed) | manifest))
    return folder


def _write_evaluations(folder: Path, losses: dict[int, float]) -> None:
    rows = []
    for step, loss in losses.items():
        for source, offset, tokens in [("web", 0.1, 3000), ("wiki", -0.2, 1000)]:
            values = {"loss": loss + offset, "perplexity": np.exp(loss + offset), "tokens": tokens}
            rows += [(step, "validation", source, metric, value) for metric, value in values.items()]
        rows.append((step, "validation", "arc_easy", "acc", 0.15 + 1 / loss))
    table = pd.DataFrame(rows, columns=["step", "split", "source", "metric", "value"])
    table.to_csv(folder / "evaluations.csv", index=False)


def _write_norms(folder: Path, steps: list[int], parameters: int, random: np.random.Generator) -> None:
    names = [f"model.layers.{layer}.mlp.weight" for layer in range(parameters)] + ["total"]
    table = pd.MultiIndex.from_product([steps, names, ["weight", "gradient"]]).to_frame(
        False, ["step", "parameter", "tensor"]
    )
    mean = np.where(table.tensor == "weight", 0.02, 1e-4) * random.lognormal(0, 0.2, len(table))
    table = table.assign(max=9 * mean, mean=mean, l1=1e4 * mean, l2=100 * mean)
    pyarrow.csv.write_csv(pa.Table.from_pandas(table), folder / "norms.csv")


def _manifest(name: str, steps: int, lr: float, seed: int) -> dict[str, Any]:
    half, seconds = steps // 2, steps / 4
    allocations = [
        {"job_id": "41", "ranks": 4, "first_step": 1, "last_step": half, "reason": "preempted", "started": 1.8e9},
        {
            "job_id": "41",
            "ranks": 2,
            "first_step": half + 1,
            "last_step": steps,
            "reason": "finished",
            "started": 1.8e9 + 2 * seconds,
        },
    ]
    allocations[0] |= {"seconds": 1.5 * seconds, "kept_seconds": seconds}
    allocations[1] |= {"seconds": seconds, "kept_seconds": seconds}
    source = {"source": "web", "role": "train", "documents": 7222, "tokens": 338025, "share": 1.0, "epochs": 2.42}
    source |= {"tokens_taken": steps * TOKENS_PER_STEP, "empty_documents": 3, "bad_records": 0, "truncated": None}
    return {
        "format": 1,
        "run": name,
        "state": "finished" if steps else "pending",
        "step": steps,
        "steps": steps or 200,
        "message": None,
        "config": {"seed": seed, "optimizer": {"name": "adamw", "lr": lr}, "train": {"global_batch_size": 16}},
        "weights_digest": "5d" * 32 if steps else None,
        "fingerprints": {
            "run": "a1" * 8,
            "tokenizer": "b2" * 8,
            "data": {"web": "c3" * 8},
            "code": {"train": "d4" * 8},
        },
        "packages": {"torch": "2.13.0", "transformers": "5.27.1"} if steps else {},
        "hardware": {"device": "cuda", "name": "NVIDIA H100"} if steps else {},
        "git": {"commit": "e5" * 20, "dirty": False},
        "backends": {"attention": "sdpa", "optimizer": "torch"} if steps else {},
        "parameters": 1_300_000 if steps else None,
        "flops_per_token": 8_000_000 if steps else None,
        "allocations": allocations if steps else [],
        "data": {"sources": [source | {"also_in_training": None}], "disk_bytes": 48_000_000} if steps else None,
        "warnings": [],
    }


def write_grid(results: Path) -> None:
    """Three learning rates by two seeds; the highest rate diverges."""
    grid = {f"lr={lr},seed={seed}": (lr, seed) for lr in (3e-4, 1e-3, 0.1) for seed in (1, 2)}
    for name, (lr, seed) in grid.items():
        fate: dict[str, Any] = {"state": "diverged", "steps": 60, "message": "The loss is nan."} if lr == 0.1 else {}
        write_run(results, name, lr=lr, seed=seed, **fate)
    write_experiment(results, list(grid), ("optimizer.lr", "seed"))
