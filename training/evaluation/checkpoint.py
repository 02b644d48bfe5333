"""All that is measured on one checkpoint, outside the trainer."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from training.engine.process import forbid_tf32
from training.evaluation.loss import evaluate_loss, evaluated_pairs, with_average
from training.evaluation.tasks import generate_samples, score_tasks
from training.fingerprint import fingerprint
from training.run.spec import RunSpec, Split
from training.store.attempts import setup_of
from training.store.backends import read_backends
from training.store.checkpoints import Checkpoint
from training.unsharded.model import load_model
from training.unsharded.scorer import Scorer
from training.unsharded.weights import StoredWeights


def evaluate_checkpoint(
    spec: RunSpec, checkpoint: Checkpoint, split: Split, gpus: int, partial: dict[str, Any] | None = None
) -> Iterator[dict[str, Any]]:
    """Yields what it has before each part that may fail, and the whole at the end. It goes on from `partial`."""
    weights = StoredWeights(checkpoint)
    trained_on = setup_of(checkpoint).get("hardware", {}).get("device") or spec.settings.resources.device
    backends = read_backends(checkpoint.lineage, trained_on) or _presumed_backends(spec, trained_on)
    torch.set_num_threads(backends["cpu_threads"])
    forbid_tf32()
    devices = [torch.device("cuda", index) for index in range(gpus)] or [torch.device("cpu")]
    precision = backends["precision"]

    def load(stored: StoredWeights) -> Any:
        return load_model(spec.engine, stored, devices, precision, checkpoint.results)

    if outcome := partial:
        model = load(weights)
    else:
        scorer = Scorer(spec.engine, devices, precision, checkpoint.results)
        if spec.references:
            device = torch.cuda.get_device_name(0) if gpus else backends["cpu_threads"]
            scorer.provide_references(spec.references / fingerprint(precision, device), evaluated_pairs(spec, split))
        # First, so that only one model is held at a time.
        averaged = spec.engine.train.ema and evaluate_loss(
            spec, split, scorer.sums_of(load(StoredWeights(checkpoint, averaged=True)))
        )
        outcome = evaluate_loss(spec, split, scorer.sums_of(model := load(weights)))
        assert outcome is not None
        outcome = with_average(outcome, averaged) if averaged else outcome
    settings, tokenizer = spec.settings.evaluation, Path(spec.engine.tokenizer)
    if split == "validation" and settings.generation and "samples" not in outcome:
        yield outcome | {"lacks": "samples"}
        outcome["samples"] = generate_samples(model, tokenizer, settings.generation, spec.settings.data.sequence_length)
    if split == "validation" and settings.tasks:
        yield outcome | {"lacks": "task scores"}
        outcome["rows"] += score_tasks(model, tokenizer, settings.tasks, settings.micro_batch_size)
    yield outcome


def _presumed_backends(spec: RunSpec, device: str) -> dict[str, Any]:
    """For a run whose notes of them are all lost."""
    precision = spec.settings.train.precision
    usual = "bf16-mixed" if device == "cuda" else "fp32"
    return {"precision": usual if precision == "auto" else precision, "cpu_threads": 1}
