"""Turns a checkpoint into a folder that transformers or peft loads."""

from pathlib import Path

from training.errors import UserError
from training.evaluation.export.folder import export_model, weights_digest
from training.evaluation.unsharded.weights import StoredWeights
from training.store.checkpoints import Checkpoint
from training.store.entries import committing, is_whole
from training.store.files import remove, write_json
from training.store.hashes import require_unchanged
from training.store.run.inventory import Inventory
from training.store.run.spec import EXPORT_SUMMARY, RunSpec


def run(run: Path, step: int = 0, into: Path | None = None) -> None:
    """Exports the run's result, or the model at a step for another run to start from."""
    spec = RunSpec.read(run)
    if into is None:
        _export_result(spec)
        return
    trajectory = spec.trajectory.ending_at(step)
    if is_whole(into) or trajectory.divergence():
        return
    if not ((checkpoint := trajectory.final()) and checkpoint.has("weights")):
        raise UserError(f"run {spec.name}: step {trajectory.steps} is no longer kept; run the same command again")
    trajectory.settle()
    with committing(into) as draft:
        write_export(spec, checkpoint, draft, merge=spec.settings.peft is not None, averaged=False)


def _export_result(spec: RunSpec) -> None:
    run = Inventory(spec)
    if run.is_exported or run.diverged:
        return
    if run.export is None:
        raise UserError(f"run {spec.name}: its last step is no longer kept; run the same command again")
    if (step := run.step_to_export) is None:
        raise UserError(f"run {spec.name}: export.which is `best`, and no step has a finite validation loss")
    if not (checkpoint := run.kept(step)):
        way_on = run.how_to_restore(run.chain.own[step]) if step in run.chain.own else "Set export.which to `last`."
        raise UserError(f"run {spec.name}: the weights of step {step}, which is to be exported, are not kept. {way_on}")
    if is_whole(run.export):  # an export in format 1 may be of another step than the best
        remove(run.export)
    settings = spec.settings.export
    with committing(run.export) as draft:
        write_export(spec, checkpoint, draft, merge=settings.merge_adapter, averaged=settings.ema)


def write_export(spec: RunSpec, checkpoint: Checkpoint, folder: Path, *, merge: bool, averaged: bool) -> None:
    weights = StoredWeights(checkpoint, averaged=averaged)
    summary = {"step": checkpoint.step, "weights_digest": weights_digest(weights)}
    pinned = spec.engine.model.model_copy(update={"revision": spec.provenance["pins"].get("model")})
    export_model(spec.engine.model_copy(update={"model": pinned}), weights, folder, merge_adapter=merge)
    require_unchanged({path: stamp for path, stamp in spec.read_in_place.items() if path not in spec.token_files})
    write_json(folder / EXPORT_SUMMARY, summary | ({"ema": True} if averaged else {}))
