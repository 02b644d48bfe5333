"""The nodes that a lineage's later jobs leave out. Each has a file, which a user deletes once the node is mended."""

from pathlib import Path
from typing import NamedTuple

from training.store.files import names_in, read_checked_json, write_json


class BadNode(NamedTuple):
    file: Path
    why: str
    is_faulty: bool
    """It has computed wrongly, and is never used. A node that is only slow is used where there is no other."""


def bad_nodes(lineage: Path) -> dict[str, BadNode]:
    files = [lineage / "bad-nodes" / name for name in names_in(lineage / "bad-nodes")]
    return {file.name: BadNode(file, **note) for file in files if (note := read_checked_json(file))}


def note_bad_node(lineage: Path, node: str, why: str, *, is_faulty: bool) -> None:
    known = bad_nodes(lineage).get(node)
    if is_faulty or not (known and known.is_faulty):
        write_json(lineage / "bad-nodes" / node, {"why": why, "is_faulty": is_faulty})


def note_pace_is_back(lineage: Path, node: str) -> None:
    if (known := bad_nodes(lineage).get(node)) and not known.is_faulty:
        known.file.unlink(missing_ok=True)
