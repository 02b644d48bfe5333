"""All that is measured on one checkpoint, outside the trainer."""

from collections.abc import Iterator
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
from training.unsharded.speech import stop_ids, tokenizer_as_trained
from training.unsharded.weights import StoredWeights


def evaluate_checkpoint(
    spec: RunSpec, checkpoint: Checkpoint, split: Split, gpus: int, partial: dict[str, Any] | None = None
) -> Iterator[dict[str, Any]]:
    """Yields what it has before each part that may fail, and the whole at the end. It goes on from `partial`."""
    trained_on = setup_of(checkpoint).get("hardware", {}).get("device") or spec.settings.resources.device
    backends = read_backends(checkpoint.lineage, trained_on) or _presumed_backends(spec, trained_on)
    torch.set_num_threads(backends["cpu_threads"])
    forbid_tf32()
    devices = [torch.device("cuda", index) for index in range(gpus)] or [torch.device("cpu")]
    precision = backends["precision"]

    def load(averaged: bool) -> Any:
        return load_model(
            spec.engine, StoredWeights(checkpoint, averaged=averaged), devices, precision, checkpoint.results
        )

    # The weights that are exported come last, so that samples and tasks get them while only one model is held.
    kinds = sorted({False, bool(spec.engine.train.ema)}, reverse=not spec.settings.export.ema)
    if outcome := partial:
        model = load(kinds[-1])
    else:
        scorer, found = Scorer(spec.engine, devices, precision, checkpoint.results), dict[bool, Any]()
        if spec.references:
            device = torch.cuda.get_device_name(0) if gpus else backends["cpu_threads"]
            folder = spec.references / fingerprint(precision, device)
            scorer.provide_references(folder, evaluated_pairs(spec, split), spec.read_in_place)
        for averaged in kinds:
            model = None
            found[averaged] = evaluate_loss(spec, split, scorer.sums_of(model := load(averaged)))
        outcome = with_average(found[False], found[True]) if True in found else found[False]
    settings, engine = spec.settings.evaluation, spec.engine
    if split == "validation" and settings.generation and "samples" not in outcome:
        yield outcome | {"lacks": "samples"}
        outcome["samples"] = generate_samples(
            model,
            tokenizer_as_trained(engine),
            settings.generation,
            engine.sequence_length,
            stops=stop_ids(engine),
            is_chat_model=engine.is_chat_model,
        )
    if split == "validation" and settings.tasks:
        yield outcome | {"lacks": "task scores"}
        outcome["rows"] += score_tasks(
            model,
            tokenizer_as_trained(engine),
            settings.tasks,
            settings.micro_batch_size,
            stops=stop_ids(engine),
            is_chat_model=engine.is_chat_model,
        )
    yield outcome


def _presumed_backends(spec: RunSpec, device: str) -> dict[str, Any]:
    """For a run whose notes of them are all lost."""
    precision = spec.settings.train.precision
    usual = "bf16-mixed" if device == "cuda" else "fp32"
    return {"precision": usual if precision == "auto" else precision, "cpu_threads": 1}
