"""The loss on the validation or test sources: one function for evaluation jobs and for the trainer's ranks."""

import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

from training.data.batches.samples import MicroBatch
from training.evaluation.scores.sets import EvaluationSet, evaluation_sets, read_seen, unseen_sets
from training.settings.samples import UNITS
from training.store.ranking import AVERAGED, METHOD, UNSEEN, overall
from training.store.run.spec import RunSpec, Split

Sums = dict[str, float]  # The summed `loss` of a micro-batch, and the objective's other parts.
Measured = tuple[Sums, int]  # With the number of supervised tokens or pairs that they are summed over.


def evaluate_loss(
    spec: RunSpec,
    split: Split,
    sums: Callable[[MicroBatch | None], Sums],
    *,
    without: Collection[str] = (),
    rank: int = 0,
    ranks: int = 1,
    gather: Callable[[Measured], list[Measured] | None] = lambda mine: [mine],
) -> dict[str, Any] | None:
    """Ranks take micro-batches in turn and `gather` their sums. If that gives None, the evaluation is given up."""
    settings, seen, rows = spec.settings.evaluation, read_seen(spec.check, split), []
    for prefix, sets in {"": evaluation_sets, UNSEEN: unseen_sets}.items():
        for source, samples in sets(spec.data, split, settings.samples, seen).items():
            if source in without:
                continue
            size, measured = settings.micro_batch_size, []
            for start in range(0, len(samples), size * ranks):
                first = start + rank * size
                batch = samples.micro_batch(first, min(size, len(samples) - first)) if first < len(samples) else None
                if (gathered := gather((sums(batch), batch.terms if batch else 0))) is None:
                    return None
                measured += gathered
            metrics = _metrics(spec, samples, measured)
            rows += [{"source": source, "metric": prefix + name, "value": value} for name, value in metrics.items()]
    return {"loss": overall({"rows": rows}), "rows": rows} | METHOD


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
    if not (total := sum(count for _, count in measured)):
        return {}
    metrics = {name: math.fsum(each[name] for each, _ in measured) / total for name in measured[0][0]}
    if (nats := cross_entropy_of(spec, metrics)) is not None:
        metrics["perplexity"] = perplexity(nats)
    metrics[spec.engine.sample.unit] = total
    if nats is not None and samples.bytes_per_token:
        metrics["bits_per_byte"] = nats / math.log(2) / samples.bytes_per_token
    return metrics


def evaluated_pairs(spec: RunSpec, split: Split) -> Iterator[MicroBatch]:
    """Each as a micro-batch of its own."""
    for sets in (evaluation_sets, unseen_sets):
        for samples in sets(spec.data, split, spec.settings.evaluation.samples, read_seen(spec.check, split)).values():
            yield from (samples.micro_batch(index, 1) for index in range(len(samples)))


def cross_entropy_of(spec: RunSpec, means: dict[str, float]) -> float | None:
    """Per token. None under an objective that does not report it."""
    if spec.engine.objective.is_plain:
        return means["loss"]
    return means.get("cross_entropy") if spec.engine.sample.unit == "tokens" else None


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)
