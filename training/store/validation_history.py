"""Which sources each key of a lineage's validations covers, so that a source keeps its curve when another is added."""

from pathlib import Path

from training.store.files import read_checked_json, write_json

Covered = dict[str, str]
"""By a source's name, a fingerprint of all that its figures depend on."""


def validation_history(lineage: Path) -> dict[str, Covered]:
    return read_checked_json(lineage / "validations.json") or {}


def note_validations(lineage: Path, validations: dict[str, Covered]) -> None:
    if not validations.keys() <= (known := validation_history(lineage)).keys():
        write_json(lineage / "validations.json", known | validations)
