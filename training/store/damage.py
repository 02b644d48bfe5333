"""Looks through a whole store for files that are missing or damaged."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from training.store import own
from training.store.checkpoints import COLUMNS, PARTS, Checkpoint, lineage_checkpoints
from training.store.entries import damaged_files, discard_damaged_files
from training.store.files import read_checked_json
from training.store.migrations.format_1 import all_entries
from training.store.store import Store

REMADE = "It is made again when an experiment needs it."
RETRAINED = "An experiment that needs it gets it back from its results, or trains it again."
REWRITTEN = "Delete it, and run Snakemake in the experiment that wrote it."


class Damage(NamedTuple):
    place: Path
    files: list[str]
    way_on: str


def find_damage(store: Store, *, deep: bool) -> Iterator[Damage]:
    """With `deep` every file is read, and one with other content is dropped, so that any plan sees the loss."""
    for entry in (*all_entries(store.root), *own.named_like(store.root, "curation")):
        if files := discard_damaged_files(entry) if deep else damaged_files(entry):
            yield Damage(entry, files, REMADE)
    for lineage in own.written(store.root, "runs"):
        checkpoints = lineage_checkpoints(lineage)
        parents = {link.parent for checkpoint in checkpoints if (link := checkpoint.link) and link.parent}
        for checkpoint in [*checkpoints, *(parent for parent in parents if not parent.folder.exists())]:
            if files := _damaged_files(checkpoint, deep=deep):
                yield Damage(checkpoint.folder, files, RETRAINED)
    for pattern, way_on in {
        f"{own.LINEAGES}/results/*/[!.]*.json": RETRAINED,
        f"{own.LINEAGES}/refs/[!.]*.json": "Its run takes the furthest checkpoint on its way, and writes it again.",
        f"{own.LINEAGES}/claims/[!.]*.json": REWRITTEN,
        f"experiments/{own.KEY}*.json": REWRITTEN,
    }.items():
        for file in sorted(store.root.glob(pattern)):
            if read_checked_json(file) is None and file.exists():
                yield Damage(file.parent, [file.name], way_on)


def _damaged_files(checkpoint: Checkpoint, *, deep: bool) -> list[str]:
    if checkpoint.link is None:
        return ["record.json"]
    files = [name for name in COLUMNS if checkpoint.table(name, checkpoint.parent_step) is None]
    for part in filter(checkpoint.occupies, PARTS):
        found = checkpoint.damaged_files((part,)) if deep else checkpoint.missing_files(part)
        if found and checkpoint.occupies(part):  # else it was pruned meanwhile
            files += found
            checkpoint.discard(found)
    return files
