"""Under which code and with which sources a lineage has been evaluated, so that those results can be found."""

from pathlib import Path

from training.store.files import read_checked_json, write_json


def evaluation_codes(lineage: Path) -> list[str]:
    """Newest first."""
    return (read_checked_json(lineage / "evaluation-codes.json") or {}).get("codes", [])


def note_evaluation_code(lineage: Path, code: str) -> None:
    if (known := evaluation_codes(lineage))[:1] != [code]:
        write_json(lineage / "evaluation-codes.json", {"codes": list(dict.fromkeys([code, *known]))})


Covered = dict[str, str]
"""By a source's name, a fingerprint of all that its figures depend on. Tasks and samples are among them."""
TASK, SAMPLES = "task ", "text samples"  # no source has a space in its name


def validation_history(lineage: Path) -> dict[str, Covered]:
    return read_checked_json(lineage / "validations.json") or {}


def note_validations(lineage: Path, validations: dict[str, Covered]) -> None:
    if not validations.keys() <= (known := validation_history(lineage)).keys():
        write_json(lineage / "validations.json", known | validations)
