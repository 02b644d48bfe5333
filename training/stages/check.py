"""Finds what would go wrong in training, before a job is queued for it, and counts what the run will take."""

from pathlib import Path

from training.errors import notify
from training.preflight.data import check_data
from training.settings.resolved import DataSpec, EngineSpec
from training.settings.run import Settings
from training.store.entries import committing, is_whole
from training.store.files import write_json


def run(settings: Settings, engine: EngineSpec, data: DataSpec, entry: Path) -> None:
    if is_whole(entry):
        return
    from training.evaluation.tasks import check_tasks
    from training.preflight.model import describe_model, model_warnings

    model = describe_model(engine)
    if settings.evaluation.tasks:
        check_tasks(settings.evaluation.tasks)
    taken_over = (settings.origin.step or 0) if settings.origin and settings.origin.load == "all" else 0
    report = check_data(
        data,
        embedding_rows=model["embedding_rows"],
        steps=lambda per_epoch: max(1, settings.last_step(taken_over, per_epoch, model) - taken_over),
        evaluation_samples=settings.evaluation.samples,
    )
    report["warnings"] += model_warnings(engine)
    with committing(entry) as draft:
        write_json(draft / "check.json", report | {"model": model})
    for source in report["sources"]:
        epochs = f", {source['epochs']:.3g} epochs" if source["epochs"] is not None else ""
        size = f"{source['documents']:,} documents, {source['tokens']:,} tokens"
        notify(f"{source['source']} ({source['role']}): {size}{epochs}")
    for name, example in report["examples"].items():
        notify(f"{name} begins with: {example}")
    for warning in report["warnings"]:
        notify(f"warning: {warning}")
