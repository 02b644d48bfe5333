"""The loss on the validation or test sources: one function for evaluation jobs and for the trainer's ranks."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from training.batches.samples import MicroBatch
from training.evaluation.sets import evaluation_sets
from training.run.spec import RunSpec, Split

Sums = dict[str, float]  # The summed `loss` of a micro-batch, and the objective's other parts.
Measured = tuple[Sums, int]  # With the number of terms in the sums.
AVERAGED_METRIC = "ema_"


def evaluate_loss(
    spec: RunSpec,
    split: Split,
    sums: Callable[[MicroBatch | None], Sums],
    *,
    rank: int = 0,
    ranks: int = 1,
    gather: Callable[[Measured], list[Measured] | None] = lambda mine: [mine],
) -> dict[str, Any] | None:
    """Ranks take micro-batches in turn and `gather` each round. If it returns None, the evaluation is given up."""
    settings = spec.settings.evaluation
    rows, losses, all_terms = [], [], 0
    for source, samples in evaluation_sets(spec.data, split, settings.samples).items():
        size, measured = settings.micro_batch_size, []
        for round_start in range(0, len(samples), size * ranks):
            first = round_start + rank * size
            batch = samples.micro_batch(first, min(size, len(samples) - first)) if first < len(samples) else None
            if (gathered := gather((sums(batch), batch.terms if batch else 0))) is None:
                return None
            measured += gathered
        if not (terms := sum(count for _, count in measured)):
            continue
        totals = {name: math.fsum(each[name] for each, _ in measured) for name in measured[0][0]}
        losses.append(totals["loss"])
        all_terms += terms
        metrics = {name: total / terms for name, total in totals.items()}
        if (nats := cross_entropy_of(spec, metrics)) is not None:
            metrics["perplexity"] = perplexity(nats)
        metrics["pairs" if spec.engine.has_pairs else "tokens"] = terms
        if nats is not None and samples.bytes_per_token:
            metrics["bits_per_byte"] = nats / math.log(2) / samples.bytes_per_token
        rows += [{"source": source, "metric": metric, "value": value} for metric, value in metrics.items()]
    overall = sum(losses) / all_terms if all_terms else math.nan
    return {"loss": overall if math.isfinite(overall) else None, "rows": rows}


def with_average(raw: dict[str, Any], averaged: dict[str, Any]) -> dict[str, Any]:
    """One evaluation from those of the weights and of their moving average."""
    rows = (row for row in averaged["rows"] if row["metric"] not in ("tokens", "pairs"))
    return raw | {"rows": raw["rows"] + [row | {"metric": AVERAGED_METRIC + row["metric"]} for row in rows]}


def evaluated_pairs(spec: RunSpec, split: Split) -> Iterator[MicroBatch]:
    """Each as a micro-batch of its own."""
    for samples in evaluation_sets(spec.data, split, spec.settings.evaluation.samples).values():
        yield from (samples.micro_batch(index, 1) for index in range(len(samples)))


def cross_entropy_of(spec: RunSpec, means: dict[str, float]) -> float | None:
    """Per token. None under an objective that does not report it."""
    if spec.engine.objective.is_plain:
        return means["loss"]
    return None if spec.engine.has_pairs else means.get("cross_entropy")


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)
