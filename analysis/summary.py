"""One row of figures per run."""

from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from analysis.curves import finite
from analysis.paired import on_common_documents, read_items
from analysis.results import Experiment, Run, last
from analysis.study import differing_settings
from analysis.text import is_number, setting_text

ORDINARY_ENDS = ("finished", "running", "diverged", "halved")
TRAINING_LOSS, VALIDATION_LOSS, CROSS_ENTROPY = "training loss", "validation loss", "validation cross-entropy"
BITS_PER_BYTE, TRAINING_REWARD = "validation loss in bits per byte", "training reward"
UNVALIDATED = (TRAINING_LOSS, TRAINING_REWARD)


def figures(run: Run) -> dict[str, Any]:
    """A diverged run has no final loss, and the evaluation before the first step is no run's result."""
    validation = run.validation[run.validation.index > 0]
    usable = finite(validation)
    final = validation.iloc[:0] if run.state == "diverged" else validation
    return {
        "steps": int(run.clock.index[-1]),
        "tokens": tokens(run),
        "final_loss": np.nan if run.state == "diverged" else run.final_loss,
        "final_validation_loss": last(final),
        "best_validation_loss": float(usable.min()),
        "best_validation_step": int(usable.idxmin()) if len(usable) else None,
        "test_loss": last(run.loss("test")),
        "goodput": goodput(run.manifest["allocations"]),
        "final_validation_step": int(final.index[-1]) if len(final) else None,
        "final_ema_loss": last(run.loss("validation", "ema_loss").reindex(final.index)),
        "parameters": run.manifest["parameters"],
        "non_embedding_parameters": run.manifest.get("non_embedding_parameters"),
        "flops": flops(run),
        "device_hours": device_seconds(run.manifest["allocations"]) / 3600,
        "bits_per_byte": last(run.loss("validation", "bits_per_byte").reindex(final.index)),
    } | (_rewards(run) if run.is_rewarded else {})


def _rewards(run: Run) -> dict[str, Any]:
    validation = run.loss("validation", "reward")
    final = validation[(validation.index > 0) & (run.state != "diverged")]
    return {
        "final_reward": last(run.curves.get("reward", final.iloc[:0])),
        "final_validation_reward": last(final),
        "final_validation_step": int(final.index[-1]) if len(final) else None,
        "test_reward": last(run.loss("test", "reward")),
    }


def tokens(run: Run) -> int:
    return int(last(run.clock.tokens))


def flops(run: Run) -> float:
    return float(run.manifest["flops_per_token"] or np.nan) * tokens(run)


def rivals(runs: list[Run]) -> list[Run]:
    """Those among which the best is sought. Runs that learn by reward are what any others prepare for."""
    return [run for run in runs if run.is_rewarded] or runs


def ranking_of(runs: list[Run]) -> dict[str, Any]:
    """Their `evaluation.rank_by`. Empty unless all have the same."""
    first = runs[0].manifest.get("ranked_by", {}) if runs else {}
    return first if all(run.manifest.get("ranked_by") == first for run in runs) else {}


def independent_of(kind: str, runs: list[Run]) -> tuple[str, ...]:
    """What the runs may differ in, and still be compared by this kind of figure."""
    if kind == BITS_PER_BYTE or kind.endswith("/bits_per_byte"):
        return ("tokenizer", "objective")
    if ranking_of(runs).get("is_task"):
        return ("tokenizer", "objective", "data that the loss is measured on")
    return ("objective",) if kind == CROSS_ENTROPY else ()


def results_of(runs: list[Run]) -> tuple[str, dict[str, float]]:
    """The kind of loss that runs are judged by, and its value for each run that finished well and has one."""
    kind, losses = _own_results(runs)
    return kind, losses_on_common_documents([run for run in runs if run.name in losses], kind) or losses


def losses_on_common_documents(runs: list[Run], kind: str) -> dict[str, float]:
    """Each run sets aside the validation documents that it has trained on. Empty unless those differ between them."""
    sources = [row for run in runs for row in (run.manifest.get("data") or {}).get("sources", [])]
    if len(runs) < 2 or kind in UNVALIDATED or not any(row.get("set_aside") for row in sources):
        return {}
    metric = metric_of(runs[0], kind)
    is_cross_entropy = metric in ("cross_entropy", "bits_per_byte") or (metric == "loss" and not runs[0].objective)
    if not is_cross_entropy or ranking_of(runs).get("is_task"):
        return {}
    tables, source = [read_items(run.folder) for run in runs], kind.rpartition("/")[0] or None
    losses = on_common_documents(tables, source, by_bytes=metric == "bits_per_byte")
    return {run.name: loss for run, loss in zip(runs, losses or [], strict=False)}


def _own_results(runs: list[Run]) -> tuple[str, dict[str, float]]:
    finished = [run for run in runs if run.fate == "finished"]
    if ranking := ranking_of(runs):
        source, metric = ranking["source"], ranking["metric"]
        if are_compared_by_bytes(finished) and metric in ("loss", "perplexity") and not ranking["is_task"]:
            metric = "bits_per_byte"
        kind = (
            f"{source}/{metric}" if source else BITS_PER_BYTE if metric == "bits_per_byte" else f"validation {metric}"
        )
        return kind, final_losses(runs, kind)
    if runs and runs[0].is_rewarded:
        return TRAINING_REWARD, {
            run.name: reward for run in finished if np.isfinite(reward := figures(run)["final_reward"])
        }
    if not (validated := [run for run in finished if len(run.validation)]):
        return TRAINING_LOSS, {run.name: run.final_loss for run in finished if np.isfinite(run.final_loss)}
    if are_compared_by_bytes(validated):
        return BITS_PER_BYTE, final_losses(runs, BITS_PER_BYTE)
    # Different objectives have different losses, but most of them also report the cross-entropy.
    objectives = {setting_text(run.objective) for run in validated}
    all_report_it = all((run.evaluations.metric == metric_of(run, CROSS_ENTROPY)).any() for run in validated)
    kind = CROSS_ENTROPY if len(objectives) > 1 and all_report_it else VALIDATION_LOSS
    return kind, final_losses(runs, kind)


def final_losses(runs: list[Run], kind: str, *, averaged: bool = False) -> dict[str, float]:
    """The final validation loss by run name. A run whose last step still awaits its evaluation has none."""
    finished = (run for run in runs if run.fate == "finished")
    losses = {run.name: curve_of(run, kind, averaged=averaged).get(run.manifest["step"], np.nan) for run in finished}
    return {name: float(loss) for name, loss in losses.items() if np.isfinite(loss)}


def curve_of(run: Run, kind: str, *, averaged: bool = False) -> pd.Series:
    """By step, this kind of validation figure."""
    metric, (source, is_of_one, _) = "ema_" * averaged + metric_of(run, kind), kind.partition("/")
    return run.of_source(source, metric) if is_of_one else run.loss("validation", metric)


def higher_is_better(runs: list[Run]) -> bool:
    return bool(ranking_of(runs).get("higher_is_better", runs and runs[0].is_rewarded))


def are_compared_by_bytes(runs: list[Run]) -> bool:
    """A tokenizer with shorter tokens has the lower loss per token, however well the text is predicted."""
    validated = [run for run in runs if len(run.validation)]
    tokenizers = {run.manifest["fingerprints"]["tokenizer"] for run in validated}
    return len(tokenizers) > 1 and all((run.evaluations.metric == "bits_per_byte").any() for run in validated)


def metric_of(run: Run, kind: str) -> str:
    """The name under which evaluations.csv has this kind of loss."""
    if kind == BITS_PER_BYTE:
        return "bits_per_byte"
    if kind in (CROSS_ENTROPY, TRAINING_LOSS):
        return "cross_entropy" if kind == CROSS_ENTROPY and run.objective else "loss"
    return kind.partition("/")[2] or kind.removeprefix("validation ")


def final_by_source(run: Run, kind: str = VALIDATION_LOSS) -> dict[str, float]:
    """Each source's validation loss at the last step. Empty if there is only one source."""
    figures = run.by_source("validation", metric_of(run, kind))
    final = {source: value for (step, source), value in figures.items() if step == run.manifest["step"]}
    return final if len(final) > 1 else {}


def task_scores(run: Run) -> dict[str, float]:
    """At its last step, as TASK/METRIC."""
    rows = run.evaluations[(run.evaluations.split == "validation") & (run.evaluations.step == run.manifest["step"])]
    rows = rows[~rows.source.isin(run.sources)]
    return {f"{task}/{metric}": value for task, metric, value in zip(rows.source, rows.metric, rows.value, strict=True)}


def shares(run: Run) -> dict[str, float]:
    """Of each training source in its mixture."""
    sources = (run.manifest.get("data") or {}).get("sources", [])
    return {row["source"]: row["share"] for row in sources if row["role"] == "train"}


def distinct_allocations(runs: list[Run]) -> list[dict[str, Any]]:
    """Runs that share their first steps each list the job that trained those. Here it counts once, in full."""
    allocations = sorted((each for run in runs for each in run.manifest["allocations"]), key=itemgetter("seconds"))
    return list({(each["job_id"], each["started"]): each for each in allocations}.values())


def device_seconds(allocations: list[dict[str, Any]], key: str = "seconds") -> float:
    return sum(allocation["ranks"] * (allocation[key] or 0) for allocation in allocations)


def goodput(allocations: list[dict[str, Any]]) -> float:
    """The share of allocated device time that went into steps that were kept."""
    allocated = device_seconds(allocations)
    return device_seconds(allocations, "kept_seconds") / allocated if allocated else np.nan


def sizes(run: Run) -> set[int]:
    """The numbers of ranks that it has trained on."""
    return {allocation["ranks"] for allocation in run.manifest.get("allocations", [])}


def interruptions(allocations: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [allocation for allocation in allocations if allocation["reason"] not in ORDINARY_ENDS]


def write_summary(experiment: Experiment, path: Path) -> None:
    settings = dict.fromkeys([*experiment.swept, *differing_settings(experiment)])
    rows = [
        {"run": _cell(run.name), "state": run.state}
        | {key: _cell(run.setting(key)) for key in settings}
        | figures(run)
        | {f"validation_loss.{source}": loss for source, loss in final_by_source(run).items()}
        | {_cell(name): score for name, score in task_scores(run).items()}
        | {f"share.{source}": share for source, share in shares(run).items() if "data.mixture" in experiment.swept}
        for run in experiment.runs
    ]
    pd.DataFrame(rows, dtype=object).to_csv(path, index=False)


def _cell(value: Any) -> Any:
    if value is None or is_number(value):
        return value
    text = setting_text(value)
    # A spreadsheet would run such a cell as a formula.
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text
