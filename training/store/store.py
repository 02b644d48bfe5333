"""The folder that holds everything computed, each entry under the fingerprint of what determines it."""

import os
from dataclasses import dataclass
from pathlib import Path

from training.errors import UserError
from training.store.files import read_json, write_json
from training.store.fingerprint import fingerprint

FORMAT = 1


@dataclass(frozen=True)
class Store:
    root: Path

    def __post_init__(self) -> None:
        if self.root.exists() and not self.root.is_dir():
            raise UserError(f"store: {self.root} is not a folder")
        found = read_json(self.root / "format.json", {"format": FORMAT})["format"]
        if found != FORMAT:
            raise UserError(f"store: {self.root} has format {found} and this samerun reads {FORMAT}; upgrade samerun")

    def create(self) -> None:
        try:
            if not (self.root / "format.json").exists():
                write_json(self.root / "format.json", {"format": FORMAT})
        except OSError as error:
            raise UserError(f"store: cannot write to {self.root}: {error.strerror}") from None

    @property
    def lock(self) -> Path:
        """Held while a plan is frozen, a job submitted or garbage collected."""
        return self.root / "store.lock"

    def entry(self, kind: str, key: str, generation: str) -> Path:
        return self.root / kind / key / generation

    def name_of(self, path: Path | str) -> str:
        """How the store refers to a path, so that the two can move together."""
        return os.path.relpath(path, self.root)

    def registration(self, results: Path) -> Path:
        """The file that tells `gc` which entries the experiment with this results folder uses."""
        return self.root / "experiments" / f"{fingerprint(self.name_of(results))}.json"
