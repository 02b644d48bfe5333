"""The loss on the validation or test sources: one function for evaluation jobs and for the trainer's ranks."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from training.batches.samples import MicroBatch
from training.evaluation.sets import EvaluationSet, evaluation_sets, read_seen, unseen_sets
from training.run.spec import RunSpec, Split
from training.store.ranking import AVERAGED, METHOD, UNSEEN, overall

Sums = dict[str, float]  # The summed `loss` of a micro-batch, and the objective's other parts.
Measured = tuple[Sums, int]  # With the number of terms in the sums.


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
    settings, seen, rows = spec.settings.evaluation, read_seen(spec.check, split), []
    for prefix, sets in {"": evaluation_sets, UNSEEN: unseen_sets}.items():
        for source, samples in sets(spec.data, split, settings.samples, seen).items():
            size, measured = settings.micro_batch_size, []
            for round_start in range(0, len(samples), size * ranks):
                first = round_start + rank * size
                batch = samples.micro_batch(first, min(size, len(samples) - first)) if first < len(samples) else None
                if (gathered := gather((sums(batch), batch.terms if batch else 0))) is None:
                    return None
                measured += gathered
            metrics = _metrics(spec, samples, measured)
            rows += [{"source": source, "metric": prefix + name, "value": value} for name, value in metrics.items()]
    return {"loss": overall({"rows": rows}), "rows": rows} | METHOD


def _metrics(spec: RunSpec, samples: EvaluationSet, measured: list[Measured]) -> dict[str, float]:
    if not (terms := sum(count for _, count in measured)):
        return {}
    metrics = {name: math.fsum(each[name] for each, _ in measured) / terms for name in measured[0][0]}
    if (nats := cross_entropy_of(spec, metrics)) is not None:
        metrics["perplexity"] = perplexity(nats)
    metrics["pairs" if spec.engine.has_pairs else "tokens"] = terms
    if nats is not None and samples.bytes_per_token:
        metrics["bits_per_byte"] = nats / math.log(2) / samples.bytes_per_token
    return metrics


def with_average(raw: dict[str, Any], averaged: dict[str, Any]) -> dict[str, Any]:
    """One evaluation from those of the weights and of their moving average."""
    rows = (row for row in averaged["rows"] if row["metric"].removeprefix(UNSEEN) not in ("tokens", "pairs"))
    return raw | {"rows": raw["rows"] + [row | {"metric": AVERAGED + row["metric"]} for row in rows]}


def evaluated_pairs(spec: RunSpec, split: Split) -> Iterator[MicroBatch]:
    """Each as a micro-batch of its own."""
    for sets in (evaluation_sets, unseen_sets):
        for samples in sets(spec.data, split, spec.settings.evaluation.samples, read_seen(spec.check, split)).values():
            yield from (samples.micro_batch(index, 1) for index in range(len(samples)))


def cross_entropy_of(spec: RunSpec, means: dict[str, float]) -> float | None:
    """Per token. None under an objective that does not report it."""
    if spec.engine.objective.is_plain:
        return means["loss"]
    return None if spec.engine.has_pairs else means.get("cross_entropy")


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)
