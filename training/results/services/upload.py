"""Uploads checkpoints or the final model to the Hub, from the submitting host."""

import tempfile
from pathlib import Path

from filelock import FileLock

from training.errors import UserError
from training.results.manifest import build_manifest
from training.results.services.hub import upload_model
from training.store.checkpoints import Checkpoint
from training.store.entries import discard_damaged_files
from training.store.files import write_json
from training.store.retention import prune
from training.store.run.inventory import Inventory
from training.store.run.spec import RunSpec


def run(run: Path, steps: list[int] | None, key: str) -> None:
    """Without `steps`, the exported model goes to the main branch."""
    spec = RunSpec.read(run)
    # One at a time: the submitting host is shared with others.
    with FileLock(spec.trajectory.lineage / "upload.lock"):
        stored = Inventory(spec)
        if steps is None and stored.final and stored.export and stored.is_exported:
            if damaged := discard_damaged_files(stored.export):
                raise UserError(f"{stored.export / damaged[0]} is damaged; the same command exports it again")
            _upload(spec, stored.export, stored.final, key, final=True)
        # Earlier steps too: a rollback may have trained them anew since their upload.
        for step in (step for step in spec.claim.awaited.get(key, []) if steps and step <= max(steps)):
            if (checkpoint := stored.kept(step)) and not stored.result(step, key):
                _upload_checkpoint(spec, checkpoint, key)


def _upload_checkpoint(spec: RunSpec, checkpoint: Checkpoint, key: str) -> None:
    from training.launch.stages.export import write_export

    settings = spec.settings.export
    with tempfile.TemporaryDirectory(dir=spec.trajectory.lineage, prefix=".aside-") as folder:
        write_export(spec, checkpoint, Path(folder), merge=settings.merge_adapter, averaged=settings.ema)
        _upload(spec, Path(folder), checkpoint, key, final=False)
    prune(spec.claim)


def _upload(spec: RunSpec, folder: Path, checkpoint: Checkpoint, key: str, *, final: bool) -> None:
    assert spec.settings.upload
    upload_model(spec.settings.upload, folder, build_manifest(Inventory(spec)), step=checkpoint.step, final=final)
    write_json(checkpoint.result(key), {"repo": spec.settings.upload.repo_of(spec.name)})
