"""Writes result folders with made-up but plausible curves, for the tests and the benchmark of the report."""

import json
import zlib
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
    offset: float = 0,
    step_seconds: float = 0.5,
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
    trend += offset
    loss = trend[1:] + random.normal(0, 0.05, steps)
    if spike_at:
        loss[spike_at - 1] = 9.75
    if manifest.get("state") == "diverged":
        loss[-6:] = [12, 80, 900, 4e4, np.inf, np.nan]
    seconds = step_seconds * random.normal(1, 0.02, steps)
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
        {"ranks": 4, "first_step": 1, "last_step": half, "reason": "preempted", "started": 1.8e9},
        {
            "ranks": 2,
            "first_step": half + 1,
            "last_step": steps,
            "reason": "finished",
            "started": 1.8e9 + 2 * seconds,
        },
    ]
    allocations[0] |= {"seconds": 1.5 * seconds, "kept_seconds": seconds}
    allocations[1] |= {"seconds": seconds, "kept_seconds": seconds}
    for allocation in allocations:
        allocation["job_id"] = str(zlib.crc32(name.encode()) % 10_000)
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
        "non_embedding_parameters": 1_000_000 if steps else None,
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


def change_manifest(folder: Path, **entries: Any) -> None:
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | entries))


def write_result(results: Path, name: str, loss: float, *, steps: int = 10, **keywords: Any) -> Path:
    """A short run with exactly this final validation loss."""
    folder = write_run(results, name, steps=steps, evaluations=0, parameters=0, **keywords)
    rows = [f"{step},validation,web,loss,{value}\n" for step, value in {0: 9, steps: loss}.items()]
    (folder / "evaluations.csv").write_text("step,split,source,metric,value\n" + "".join(rows))
    return folder


def write_every_fate(results: Path) -> list[str]:
    """A sweep of rates in which the runs are halved, finished, running, failed, blown up, diverged and pending."""
    fates: dict[float, dict[str, Any]] = {
        3e-5: {"state": "halved", "steps": 50},
        3e-4: {},
        1e-3: {},
        3e-3: {"state": "running", "steps": 120},
        0.01: {"state": "failed", "steps": 30, "evaluations": 1, "message": "ZeroDivisionError"},
        0.1: {},
        0.3: {"state": "pending", "steps": 0},
        1e30: {"state": "diverged", "steps": 20, "evaluations": 1},
    }
    for lr, fate in fates.items():
        config = {"seed": 1, "optimizer": {"lr": lr}}
        folder = write_run(results, f"lr={lr}", lr=min(lr, 0.1), config=config, **fate)
        change_manifest(folder, steps=200)
    for name, column in {"metrics.csv": "loss", "evaluations.csv": "value"}.items():
        table = pd.read_csv(results / "runs/lr=0.1" / name)
        table.loc[table.step > 100, column] *= 1000
        table.to_csv(results / "runs/lr=0.1" / name, index=False)
    names = [f"lr={lr}" for lr in fates]
    write_experiment(results, names, ("optimizer.lr",))
    return names


def add_all_extras(folder: Path) -> None:
    """To a run of 200 steps: a rollback, an objective's parts, a probe, experts, averaged weights and task errors."""
    metrics = pd.read_csv(folder / "metrics.csv").assign(perplexity=None)
    metrics = metrics.assign(cross_entropy=metrics.loss - 0.01, z_loss=0.01)
    metrics.to_csv(folder / "metrics.csv", index=False)
    abandoned = metrics[metrics.step.between(121, 130)].assign(
        loss=[2.7, 2.7, 4, 6, 7, 90, 7e3, np.nan, 7, 7], rollback=1
    )
    abandoned.to_csv(folder / "abandoned.csv", index=False)
    change_manifest(folder, rollbacks=[{"detected_at": 130, "back_to": 120, "skip_steps": [[121, 130]]}])
    (folder / "probes.csv").write_text("step,name,value\n50,entropy,3.5\n50,rank,7\n100,entropy,2.5\n100,rank,9\n")
    (folder / "experts.csv").write_text("step,balancing_loss,max_load,min_load\n50,2.1,1.9,0.2\n100,2.0,1.3,0.7\n")
    rows = pd.read_csv(folder / "evaluations.csv")
    losses, scores = rows[rows.metric == "loss"], rows[rows.metric == "acc"]
    extras = [
        losses.assign(metric="ema_loss", value=losses.value - 0.25),
        losses.assign(metric="z_loss", value=0.01),
        scores.assign(metric="acc_stderr", value=0.02),
    ]
    pd.concat([rows, *extras]).to_csv(folder / "evaluations.csv", index=False)


def ladder_loss(parameters: Any, tokens: Any) -> Any:
    return 1.7 + 60 / parameters**0.35 + 90 / tokens**0.3


def write_ladder(results: Path) -> None:
    """Four widths, with heads that move along, by three budgets of FLOPs. The losses are those of `ladder_loss`."""
    names = []
    for width in (32, 64, 128, 256):
        for budget in (1, 3, 9):
            size, steps = 1000 * width, 2560 * budget // width
            config = {"seed": 1, "model": {"width": width, "heads": width // 16}, "train": {"flops": budget}}
            names.append(f"width={width},flops={budget}")
            folder = write_result(
                results, names[-1], ladder_loss(size, steps * TOKENS_PER_STEP), steps=steps, config=config
            )
            change_manifest(folder, parameters=size, flops_per_token=6 * size)
    write_experiment(results, names, ("model.width", "train.flops"))
