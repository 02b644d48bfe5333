"""The same bytes are other documents when they are read in another format, as after a file was renamed."""

from collections.abc import Callable
from pathlib import Path

from training.fingerprint import fingerprint
from training.store.files import read_checked_json, write_json


class Readings:
    """The released fingerprint of a source leaves out the formats that its file names imply.

    So it goes on standing for the formats that this store first saw, and any others enter a new fingerprint.
    """

    def __init__(self, store: Path) -> None:
        self._folder = store / "readings"
        self._first: dict[str, str] = {}

    def identity(self, content: str, formats: list[str], had_other_formats: Callable[[], bool]) -> str:
        reading = fingerprint(formats)
        if content not in self._first:
            note = read_checked_json(self._folder / f"{content}.json") or {}
            # Without the note, and with several to choose from, it stands for none: the wrong run would be worse.
            self._first[content] = note.get("formats") or ("unknown" if had_other_formats() else reading)
        return content if self._first[content] == reading else fingerprint(content, reading)

    def write(self) -> None:
        for content, reading in self._first.items():
            write_json(self._folder / f"{content}.json", {"formats": reading})
