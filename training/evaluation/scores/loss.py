"""The loss on the validation or test sources: one function for evaluation jobs and for the trainer's ranks."""

import math
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from training.data.batches.samples import MicroBatch
from training.evaluation.scores.documents import DocumentLosses, Share
from training.evaluation.scores.sets import EvaluationSet, measured_sets
from training.settings.samples import UNITS
from training.store.ranking import AVERAGED, METHOD, UNSEEN, overall
from training.store.run.spec import RunSpec, Split

Sums = dict[str, float]  # The summed `loss` of a micro-batch, and the objective's other parts.
# With the number of supervised tokens or pairs that they are summed over, and the documents' shares of the loss.
Measured = tuple[Sums, int, list[Share]]


def evaluate_loss(
    spec: RunSpec,
    split: Split,
    sums: Callable[[MicroBatch | None, list[float] | None], Sums],
    *,
    by_document: bool = False,
    without: Collection[str] = (),
    rank: int = 0,
    ranks: int = 1,
    gather: Callable[[Measured], list[Measured] | None] = lambda mine: [mine],
) -> dict[str, Any] | None:
    """Ranks take micro-batches in turn and `gather` their sums. If that gives None, the evaluation is given up.

    With `by_document` it also has `items`: by source, a row for each document that counts for the ranking.
    """
    settings, rows, items = spec.settings.evaluation, [], {}
    by_document &= split == "validation" and spec.engine.sample.unit == "tokens"
    for prefix, source, samples in measured_sets(spec, split, without):
        size, measured = settings.micro_batch_size, []
        documents = DocumentLosses(samples) if by_document else None
        for start in range(0, len(samples), size * ranks):
            own = range(start + rank * size, min(start + (rank + 1) * size, len(samples)))
            batch = samples.micro_batch(own.start, len(own)) if own else None
            by_token: list[float] = []
            summed = sums(batch, by_token if documents else None)
            shares = documents.shares(own, by_token) if documents and batch else []
            if (gathered := gather((summed, batch.terms if batch else 0, shares))) is None:
                return None
            measured += gathered
        if documents and rank == 0:
            metric = "loss" if spec.engine.objective.is_plain else "cross_entropy"
            shares = [share for _, _, each in measured for share in each]
            items[source] = documents.rows(shares, source, metric, Path(spec.data.tokenizer))
        metrics = _metrics(spec, samples, measured)
        rows += [{"source": source, "metric": prefix + name, "value": value} for name, value in metrics.items()]
    return {"loss": overall({"rows": rows}), "rows": rows} | METHOD | ({"items": items} if by_document else {})


def kinds_of_weights(spec: RunSpec) -> list[bool]:
    """Whether each is the average. The exported ones come last, and so are still loaded for samples and tasks."""
    return sorted({False, bool(spec.engine.train.ema)}, reverse=not spec.settings.export.ema)


def with_average(measure: Callable[[bool], dict[str, Any] | None], spec: RunSpec) -> dict[str, Any] | None:
    """Measures the weights and, with `train.ema`, their moving average. None if a measurement was given up."""
    found = {averaged: measure(averaged) for averaged in kinds_of_weights(spec)}
    if not (trained := found[False]) or not (average := found.get(True, {"rows": []})):
        return None
    rows = (row for row in average["rows"] if row["metric"].removeprefix(UNSEEN) not in UNITS)
    return trained | {"rows": trained["rows"] + [row | {"metric": AVERAGED + row["metric"]} for row in rows]}


def with_rows(evaluation: dict[str, Any], rows: list[dict[str, Any]]) -> dict[str, Any]:
    """As if the sources of these rows had been measured with its own."""

    def place(row: dict[str, Any]) -> tuple[bool, bool, str]:
        return row["metric"].startswith(AVERAGED), UNSEEN in row["metric"], row["source"]

    joined = evaluation | {"rows": sorted(evaluation["rows"] + rows, key=place)}
    return joined | {"loss": overall(joined)}


def _metrics(spec: RunSpec, samples: EvaluationSet, measured: list[Measured]) -> dict[str, float]:
    if not (total := sum(count for _, count, _ in measured)):
        return {}
    metrics = {name: math.fsum(each[name] for each, _, _ in measured) / total for name in measured[0][0]}
    if (nats := cross_entropy_of(spec, metrics)) is not None:
        metrics["perplexity"] = perplexity(nats)
    metrics[spec.engine.sample.unit] = total
    if nats is not None and samples.bytes_per_token:
        metrics["bits_per_byte"] = nats / math.log(2) / samples.bytes_per_token
    return metrics


def evaluated_pairs(spec: RunSpec, split: Split) -> Iterator[MicroBatch]:
    """Each as a micro-batch of its own."""
    for _, _, samples in measured_sets(spec, split):
        yield from (samples.micro_batch(index, 1) for index in range(len(samples)))


def cross_entropy_of(spec: RunSpec, means: dict[str, float]) -> float | None:
    """Per token. None under an objective that does not report it."""
    if spec.engine.objective.is_plain:
        return means["loss"]
    return means.get("cross_entropy") if spec.engine.sample.unit == "tokens" else None


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)
