"""Finds what would go wrong in training, before a job is queued for it, and counts what the run will take."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from training.data.batches.sizes import last_step, sequences_between
from training.errors import UserError, naming_run, notify
from training.launch.side_jobs import gpus_to_hold_model
from training.settings.resolved import DataSpec, EngineSpec
from training.settings.run import Settings
from training.store.entries import committing, is_whole
from training.store.files import write_json
from training.store.hashes import Stamp, require_unchanged
from training.store.run.items import SEEN
from training.store.run.spec import RunSpec
from training.trainer.preflight.data import DataCheck


class CheckedRun(BaseModel):
    name: str
    settings: Settings
    engine: EngineSpec
    entry: Path
    stamps: dict[str, Stamp]


def run(data: DataSpec, runs: list[CheckedRun]) -> None:
    """For runs on the same data. Their models come first, as a mistake there shows without reading any."""
    if not (runs := [each for each in runs if not is_whole(each.entry)]):
        return
    from training.engine.grpo.needs import check_rewards  # late: it needs torch

    models = list(map(_check_model, runs))
    with naming_run(runs[0].name):
        checked = DataCheck(data, runs[0].settings.evaluation.samples)
    warned: dict[str, list[str]] = {}
    for each, model in zip(runs, models, strict=True):
        with naming_run(each.name):
            report = _report(each.settings, checked, model)
            check_rewards(each.engine, data)
        require_unchanged(each.stamps)
        with committing(each.entry) as draft:
            write_json(draft / "check.json", report)
            write_json(draft / SEEN, checked.seen)
        if each is runs[0]:
            _describe_data(report, "pairs" if data.settings.has_pairs else "documents", with_epochs=len(runs) == 1)
        for warning in report["warnings"]:
            warned.setdefault(warning, []).append(each.name)
    for warning, names in warned.items():
        notify(f"warning: {warning}" if len(names) == len(runs) else f"warning: run {', '.join(names)}: {warning}")


def _check_model(checked: CheckedRun) -> dict[str, int]:
    from training.evaluation.scores.tasks import check_tasks
    from training.trainer.preflight.model import describe_model, require_weights

    with naming_run(checked.name):
        model = describe_model(checked.engine)
        if checked.settings.evaluation.tasks:
            check_tasks(checked.settings.evaluation.tasks)
        require_weights(checked.engine)
        return model


def _report(settings: Settings, data: DataCheck, model: dict[str, int]) -> dict[str, Any]:
    start = (settings.origin.step or 0) if settings.origin and settings.origin.load == "all" else 0
    per_epoch = data.batches_per_epoch(settings.train.first_batch_size)
    steps = max(1, last_step(settings, start, per_epoch, model) - start)
    samples = sequences_between(settings.train, start, start + steps)
    report = data.report(model["embedding_rows"], samples, settings.data.mixture)
    return {"batches_per_epoch": per_epoch, "steps": steps, **report, "model": model}


def _describe_data(report: dict[str, Any], unit: str, *, with_epochs: bool) -> None:
    for row in report["curation"]:
        notify("{source}: {step} removed {documents_removed:,} of {documents_in:,} documents".format_map(row))
    for source in report["sources"]:
        epochs = f", {source['epochs']:.3g} epochs" if with_epochs and source["epochs"] is not None else ""
        size = f"{source['documents']:,} {unit}, {source['tokens']:,} tokens"
        aside = {
            "too long, and left out": source["too_long"],
            "like training data, and not counted": source.get("set_aside"),
        }
        notes = "".join(f"; {count:,} are {why}" for why, count in aside.items() if count)
        notify(f"{source['source']} ({source['role']}): {size}{epochs}{notes}")
    for name, example in report["examples"].items():
        notify(f"{name} begins with: {example}")


def rehearse(run: Path, folder: Path) -> None:
    from training.trainer.rehearsal.fit import Placement, hardware_of

    spec = RunSpec.read(run)
    settings, gpu = spec.settings, spec.settings.resources.known_gpu
    assert gpu
    placement = Placement(spec.engine, hardware_of(gpu), settings.busy_sizes()[0])
    need = placement.need()
    if need.cannot_fit(gpu.memory):
        raise UserError(f"run {spec.name} does not fit: {placement.verdict()}. To try anyway, set resources.gpu: null")
    if not need.fits(gpu.memory):
        notify(f"warning: run {spec.name} may run out of memory: {placement.verdict()}")
    needed, per_node = gpus_to_hold_model(spec), spec.engine.devices_per_node
    if spec.evaluation_keys and not settings.evaluation.inline and needed > per_node:
        raise UserError(
            f"run {spec.name}: an evaluation job needs {needed} GPUs of one node to hold the model, and "
            f"resources.devices_per_node is {per_node}. Raise it, or set evaluation.inline: true"
        )
    write_json(folder / "rehearsal.json", {"gpu": gpu.name, "memory_bytes": need.bytes})
