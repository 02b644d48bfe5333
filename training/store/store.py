"""The folder that holds everything computed, each entry under the fingerprint of what determines it."""

import os
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from training.errors import UserError, denial
from training.store.entries import is_whole
from training.store.files import read_checked_json, write_json
from training.store.migrations import format_1
from training.store.sharing import require_flock, share_with_group

FORMAT = 2


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._whole: set[Path] = set()

    @cached_property
    def format(self) -> int:
        """A store that has lost the file counts as format 1: migrating it once more does no harm."""
        return (read_checked_json(self.root / "format.json") or {}).get("format", 1)

    def require_known_format(self) -> None:
        if self.root.exists() and not self.root.is_dir():
            raise UserError(f"store: {self.root} is not a folder")
        if self.format not in range(1, FORMAT + 1):
            raise UserError(
                f"store: {self.root} has format {self.format} and this samerun reads {FORMAT}; upgrade samerun"
            )

    def open_for_writing(self, *, across_nodes: bool = False) -> None:
        """Makes the store if there is none, and migrates an older one. Looking at a store does neither."""
        self.require_known_format()
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            share_with_group(self.root)
            require_flock(self.root, across_nodes=across_nodes)
            if self.format != FORMAT:
                with FileLock(self.lock):
                    format_1.migrate(self.root)
                    write_json(self.root / "format.json", {"format": FORMAT})  # last: an interrupted one starts over
                self.format = FORMAT
        except PermissionError as error:
            raise UserError(f"store: cannot write to {denial(error)}") from None
        except OSError as error:
            raise UserError(f"store: cannot write to {self.root}: {error.strerror}") from None

    @property
    def lock(self) -> Path:
        """Held while a plan is frozen, a job submitted or garbage collected."""
        return self.root / "store.lock"

    def entry(self, kind: str, key: str, code: str) -> Path:
        return self.root / kind / key / code

    def holds(self, entry: Path) -> bool:
        """Whether the entry is there with all its files. A yes is remembered, since many runs ask for the same."""
        if entry not in self._whole and (is_whole(entry) or (self.format == 1 and format_1.looks_whole(entry))):
            self._whole.add(entry)
        return entry in self._whole

    def commit_file(self, key: str) -> Path:
        """Holds the commit that a Hub name stood for when this store first fetched it."""
        return self.root / "pins" / f"{key}.json"

    def name_of(self, path: Path | str) -> str:
        """How the store refers to a path, so that the two can move together."""
        return os.path.relpath(path, self.root)
