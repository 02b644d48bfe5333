"""Which settings and inputs determine a run's weights, and each result derived from them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from training.fingerprint import fingerprint
from training.plan.prepared import Prepared
from training.settings.data import Data
from training.settings.merging import LENGTHS
from training.settings.resolved import EngineSpec
from training.settings.run import Settings
from training.store.evaluation_history import SAMPLES, TASK, Covered
from training.store.migrations.faults import was_exported_wrongly
from training.store.run.spec import RunSpec, Split


def written_identity(run: Prepared, faults: Sequence[str] = ()) -> dict[str, Any]:
    """The inputs and the training settings, except what names a checkpoint: rates, skips, later batch sizes, length."""
    settings = run.settings
    return (
        {
            "seed": settings.seed,
            "tokenizer": run.tokenizer.identity,
            "data": _training_data_identity(run),
            "model": run.model_identity,
            "train": settings.train.identity(without=(*LENGTHS, "batch_ramp"))
            | {"global_batch_size": settings.train.first_batch_size},
            "optimizer": settings.optimizer.identity(without=("lr",)),
        }
        | run.objective_identity
        | ({"corrected": faults} if faults else {})
    )


def training_identity(written: dict[str, Any], determinism: str) -> dict[str, Any]:
    """Of these, all that influences the weights. Memory settings do not, except `selective` in a compiled block."""
    train = without_rounding(written["train"] | {"determinism": determinism})
    del train["sharding"]
    train["activation_checkpointing"] = train["activation_checkpointing"] == "selective"
    return written | {"train": train}


def without_rounding(train: dict[str, Any]) -> dict[str, Any]:
    """Outside `exact` these only change the rounding, like the number of ranks, and may change on a resume."""
    rounding = () if train["determinism"] == "exact" else ("micro_batch_size", "cpu_threads")
    return {key: value for key, value in train.items() if key not in rounding}


def _training_data_identity(run: Prepared) -> dict[str, Any]:
    data, names = run.settings.data, run.settings.data.training_sources()
    unrelated = ("sources", "validation", "test", "skip_steps", "piece_bytes", "repeated_prefixes", "mixture")
    weights = [data.mixture[name] for name in names] if isinstance(data.mixture, dict) and len(names) > 1 else None
    documents = run.source_identities(names)  # with their names, which seed each shuffle
    return data.identity(without=unrelated) | {"documents": documents, "weights": weights} | run.selections


def evaluation_keys(run: Prepared, code: str) -> dict[Split, str]:
    evaluation, data = run.settings.evaluation, run.settings.data
    common = [evaluation.samples, code]
    keys: dict[Split, str] = {}
    if run.settings.evaluates:
        extras = evaluation.identity(
            without=("every_steps", "at_start", "inline", "micro_batch_size", "rank_by", "higher_is_better")
        )
        if extras["tasks"]:
            extras["tasks"]["include_path"] = run.task_files_identity
        sources, held_out = run.source_identities(data.validation), data.training_sources() if data.holdout else []
        if evaluation.tasks or evaluation.generation:
            extras |= {"chat": True} if run.engine.is_chat_model else {}
            extras |= {"ema": True} if run.settings.export.ema else {}
        keys["validation"] = "validation-" + fingerprint(
            sources, held_out, extras, common + _apart(data, data.validation)
        )
    if data.test:
        keys["test"] = "test-" + fingerprint(run.source_identities(data.test), common + _apart(data, data.test))
    return keys


def _apart(data: Data, names: list[str]) -> list[str]:
    """The batching of those sources that are not batched as the training data is."""
    return [kind for name in names if (kind := data.batching_of(name)) != data.training_batching]


def validations(run: Prepared, code: str) -> dict[str, Covered]:
    """The run's key, and those that it had before any one source was added, each with the sources that it covers."""
    data, found = run.settings.data, {}
    held_out = data.training_sources() if data.holdout else []
    for without in (None, *data.validation) if run.settings.evaluates else ():
        names = [name for name in data.validation if name != without]
        settings = run.settings.model_copy(update={"data": data.model_copy(update={"validation": names})})
        if key := evaluation_keys(replace(run, settings=settings), code).get("validation"):
            how = [run.settings.evaluation.samples, code]
            found[key] = {
                name: fingerprint(run.sources[name].identity, data.batching_of(name), how) for name in held_out + names
            } | _prompted(run, code)
    return found


def _prompted(run: Prepared, code: str) -> Covered:
    evaluation, how = run.settings.evaluation, [run.engine.is_chat_model, run.settings.export.ema, code]
    found = {SAMPLES: fingerprint(evaluation.generation.identity(), how)} if evaluation.generation else {}
    if tasks := evaluation.tasks:
        options = fingerprint(tasks.identity(without=("names", "include_path")), run.task_files_identity, how)
        found |= {TASK + name: options for name in tasks.names}
    return found


def export_key(settings: Settings, engine: EngineSpec, validation_key: str | None, code: str) -> str:
    best_of = [validation_key, settings.evaluation.every_steps] if settings.export.which == "best" else None
    if best_of and (ranking := settings.ranking):
        best_of.append(ranking.model_dump_json())
    corrected = ["corrected"] * was_exported_wrongly(settings, engine)
    return "export-" + fingerprint(settings.export.identity(), best_of, code, *corrected)


def upload_key(spec: RunSpec, *, final: bool) -> str:
    assert spec.settings.upload
    return "upload-" + fingerprint(spec.settings.upload.repo_of(spec.name), final and spec.export_key)
