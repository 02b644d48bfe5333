"""What each `auto` of a run came to at its first start, kept for each kind of device."""

from pathlib import Path
from typing import Any

from training.store.attempts import Attempt
from training.store.files import read_checked_json, write_json


def read_backends(lineage: Path, device_type: str) -> dict[str, Any] | None:
    if stored := read_checked_json(_file(lineage, device_type)):
        return stored
    attempts = [Attempt(folder) for folder in lineage.glob("jobs/*/attempts/*")]
    attempts.sort(key=lambda attempt: attempt.note("start").get("started", 0))
    setups = [setup for attempt in attempts if (setup := attempt.note("setup"))]
    # Format 1 has one file, for whichever kind of device came first.
    came_first = setups[0]["hardware"]["device"] if setups else device_type
    if came_first == device_type and (stored := read_checked_json(lineage / "backends.json")):
        return stored
    # Each attempt notes them too, and so they outlive a purge of the file.
    return next((setup.get("backends") for setup in setups if setup["hardware"]["device"] == device_type), None)


def keep_backends(lineage: Path, device_type: str, backends: dict[str, Any]) -> None:
    if not read_checked_json(file := _file(lineage, device_type)):
        write_json(file, read_backends(lineage, device_type) or backends)


def _file(lineage: Path, device_type: str) -> Path:
    return lineage / f"backends-{device_type}.json"
