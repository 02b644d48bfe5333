"""Whether a download has all the files of its commit. A seal only says that it still has those that it was given."""

from pathlib import Path

from training.store.files import names_in, read_checked_json, write_text

COMPLETE = ".complete"


def note_complete(folder: Path) -> None:
    write_text(folder / COMPLETE, "")


def is_complete(folder: Path) -> bool:
    return (folder / COMPLETE).exists()


def can_be_trusted(folder: Path, patterns: list[str]) -> bool:
    """One without the note may have lost its first files to the download beside it, and is compared with the Hub."""
    return is_complete(folder) or (len(names_in(folder.parent)) == 1 and looks_usable(folder, patterns))


def looks_usable(folder: Path, patterns: list[str]) -> bool:
    """All that can be told without the Hub."""
    if not any("safetensors" in pattern for pattern in patterns):
        return "config.json" not in patterns or any(folder.glob("*config.json"))
    index = read_checked_json(folder / "model.safetensors.index.json") or {}
    return all((folder / name).exists() for name in ("config.json", *index.get("weight_map", {}).values()))
