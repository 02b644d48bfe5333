"""Tokens that a release may have got wrong. They stay in the store, and are made anew under another name."""

from collections.abc import Callable
from pathlib import Path

from training.fingerprint import fingerprint
from training.store.files import read_checked_json

# By the version of the reading that mended them: whether a piece with this summary has the faults.
CONVERSATIONS, FIELDS_AND_MARKERS = 2, 3
_IS_MISREAD: dict[int, Callable[[dict], bool]] = {
    CONVERSATIONS: lambda summary: "chat_version" not in summary,
    FIELDS_AND_MARKERS: lambda summary: (
        "reading_version" not in summary
        and any(map(summary.get, ("unread_system_fields", "dropped_thoughts", "markers")))
    ),
}


def replacement_of(entry: Path, version: int) -> Path:
    return entry.parents[1] / fingerprint(entry.parent.name, version) / entry.name


def entry_to_use(entry: Path, version: int) -> Path:
    replacement = replacement_of(entry, version)
    if (replacement / "review.json").exists():  # format 2 left this note where it had found the old tokens right
        return entry
    summary = read_checked_json(entry / "summary.json")
    return replacement if replacement.exists() or (summary and _IS_MISREAD[version](summary)) else entry
