"""All that is measured on one checkpoint, outside the trainer."""

from collections.abc import Iterator
from typing import Any

import torch

from training.engine.process import forbid_tf32
from training.evaluation.scores.loss import evaluate_loss, evaluated_pairs, kinds_of_weights, with_average, with_rows
from training.evaluation.scores.rewards import evaluate_rewards
from training.evaluation.scores.task_items import clean_scores, task_items
from training.evaluation.scores.tasks import generate_samples, score_tasks
from training.evaluation.unsharded.model import load_model
from training.evaluation.unsharded.scorer import Scorer
from training.evaluation.unsharded.weights import StoredWeights
from training.fingerprint import fingerprint
from training.model.speech import stop_ids, tokenizer_as_trained
from training.settings.resolved import EngineSpec
from training.store.attempts import setup_of
from training.store.backends import read_backends
from training.store.checkpoints import Checkpoint
from training.store.evaluation_history import TASK
from training.store.run.inventory import Inventory, Measured
from training.store.run.items import keeps_items
from training.store.run.spec import RunSpec, Split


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

    loaded: dict[bool, Any] = {}

    def load(averaged: bool) -> Any:
        if averaged not in loaded:
            loaded.clear()  # one model at a time
            weights = StoredWeights(checkpoint, averaged=averaged)
            loaded[averaged] = load_model(spec.engine, weights, devices, precision, checkpoint.results)
        return loaded[averaged]

    before = Inventory(spec).measured_before(checkpoint.step) if split == "validation" else Measured([], {}, [])
    has_items = keeps_items(spec, checkpoint.step)
    if not (outcome := partial):
        scorer = Scorer(spec.engine, devices, precision, checkpoint.results)
        if spec.references:
            device = torch.cuda.get_device_name(0) if gpus else backends["cpu_threads"]
            folder = spec.references / fingerprint(precision, device)
            scorer.provide_references(folder, evaluated_pairs(spec, split), spec.read_in_place)
        known = {row["source"] for row in before.rows}

        def measure(averaged: bool) -> dict[str, Any] | None:
            options: dict[str, Any] = {"by_document": has_items and not averaged, "without": known}
            if spec.engine.sample.is_sampled:
                return evaluate_rewards(spec, split, checkpoint.step, lambda work: work(load(averaged)), **options)
            return evaluate_loss(spec, split, scorer.sums_of(load(averaged)), **options)

        outcome = with_average(measure, spec)
        assert outcome
        outcome = with_rows(outcome, before.rows) if known else outcome
    model = load(kinds_of_weights(spec)[-1])
    settings, engine = spec.settings.evaluation, spec.engine
    if split == "validation" and settings.generation and "samples" not in outcome:
        yield outcome | {"lacks": "samples"}
        tokenizer, options = _prompting(engine)
        outcome["samples"] = before.samples or generate_samples(
            model, tokenizer, settings.generation, engine.sequence_length, **options
        )
    if split == "validation" and settings.tasks:
        yield outcome | {"lacks": "task scores"}
        tokenizer, options = _prompting(engine)
        scores = {}
        for name in settings.tasks.names:  # each alone, so that its score does not depend on which others there are
            if stored := before.tasks.get(name):
                scores[name] = stored
                continue
            task = settings.tasks.model_copy(update={"names": [name]})
            measured, answers = score_tasks(model, tokenizer, task, settings.micro_batch_size, **options)
            items = task_items(answers, measured)
            scores[name] = measured + clean_scores(spec, answers, items, tokenizer)
            if has_items and items:
                outcome["items"] = outcome.get("items", {}) | {TASK + name: items}
        distinct = {(row["source"], row["metric"]): row for rows in scores.values() for row in rows}
        outcome |= {"rows": [*outcome["rows"], *distinct.values()], "tasks": scores}
    yield outcome


def _prompting(spec: EngineSpec) -> tuple[Any, dict[str, Any]]:
    return tokenizer_as_trained(spec), {"stops": stop_ids(spec), "is_chat_model": spec.is_chat_model}


def _presumed_backends(spec: RunSpec, device: str) -> dict[str, Any]:
    """For a run whose notes of them are all lost."""
    precision = spec.settings.train.precision
    usual = "bf16-mixed" if device == "cuda" else "fp32"
    return {"precision": usual if precision == "auto" else precision, "cpu_threads": 1}
