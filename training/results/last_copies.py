"""A finished run's results may be all that is left of it: stores lie on scratch, which is purged or not mounted."""

from pathlib import Path

from training.errors import notify
from training.fingerprint import fingerprint
from training.store.entries import is_whole
from training.store.files import read_checked_json
from training.store.run.inventory import Inventory

EARLIER = "earlier"


def would_replace_more(run: Inventory) -> bool:
    """Whether its folder holds a run that has ended, while this one has not."""
    folder = run.spec.results / "runs" / run.spec.name
    state = (read_checked_json(folder / "manifest.json") or {}).get("state")
    has_ended = (folder / "model").is_dir() or state in ("diverged", "halved")
    return has_ended and not (run.is_exported or run.diverged or run.spec.halved)


def rescue_last_copy(folder: Path, store: Path) -> None:
    """Before a run's folder loses its model without getting another."""
    manifest = read_checked_json(folder / "manifest.json") or {}
    place = manifest.get("stored_as", {})
    if not (folder / "model").is_dir():
        return
    if checkpoint := place.get("checkpoint"):
        family, code, _, step = checkpoint.split("/")
        if is_whole(store / "runs" / family / code / "results" / step / place["export"]):
            return
    rescued = folder.parents[1] / EARLIER / f"{folder.name}-{fingerprint(manifest, folder.stat().st_mtime_ns)[:8]}"
    rescued.parent.mkdir(exist_ok=True)
    folder.rename(rescued)
    notify(f"the store has no copy of the model that was in {folder}, so it is kept in {rescued}")
