"""The experiments that use a store. Each is known by a random id, which its results folder carries along."""

import os
import uuid
from pathlib import Path

from pydantic import BaseModel

from training.fingerprint import fingerprint
from training.store.files import DamagedFile, read_checked, read_checked_json, write_checked_json, write_json
from training.store.own import registrations
from training.store.store import Store

ID_FILE = ".experiment-id.json"


class Registration(BaseModel, frozen=True):
    """What an experiment was last run with. `gc` spares all that this reaches."""

    results: Path
    id: str | None = None
    """Format 1 has none."""
    place: str | None = None
    """The results folder as seen from the store, with links resolved. It holds when the two are copied together."""
    decided: bool = False
    runs: list[str] = []
    uses: list[str] = []
    adoptions: dict[str, str] = {}
    """The lineages that its runs stay in after `on_code_change: keep`."""

    @classmethod
    def read(cls, file: Path) -> "Registration":
        if (found := read_checked(cls, file)) is None:
            raise DamagedFile(file)
        return found

    @property
    def is_gone(self) -> bool:
        """A folder that this user may not look into counts as there."""
        try:
            return _read_id(self.results) != self.id if self.id else not self.results.exists()
        except PermissionError:
            return False


class Membership:
    """One experiment's place in a store."""

    def __init__(self, store: Store, results: Path) -> None:
        self._store, self._results = store, results
        self._place = os.path.relpath(results.resolve(), store.root.resolve())
        self.id = _read_id(results) or uuid.uuid4().hex
        self._replaced: list[Path] = []
        own = _read_if_sound(self.file)
        if own and own.place != self._place and not own.is_gone:  # this folder is a copy of one that is still there
            self.id, own = uuid.uuid4().hex, Registration(results=results, adoptions=own.adoptions)
        elif own is None:
            self._replaced = [file for file in registrations(store.root) if self._is_own_of_format_1(file)]
            own = next(map(Registration.read, self._replaced), None)
        self.registration = own or Registration(results=results)

    @property
    def file(self) -> Path:
        return self._store.root / "experiments" / f"{self.id}.json"

    @property
    def files(self) -> list[Path]:
        return [self.file, *self._replaced]

    def register(self, **changes: object) -> None:
        changes |= {"results": self._results, "id": self.id, "place": self._place}
        self.registration = self.registration.model_copy(update=changes)
        if _read_id(self._results) != self.id:
            write_json(self._results / ID_FILE, {"id": self.id})
        write_checked_json(self.file, self.registration.model_dump(mode="json"))
        for file in self._replaced:
            file.unlink(missing_ok=True)

    def _is_own_of_format_1(self, file: Path) -> bool:
        found = _read_if_sound(file)
        if found is None or found.id:
            return False
        return found.results == self._results or file.stem == fingerprint(self._place)


def _read_if_sound(file: Path) -> Registration | None:
    try:
        return read_checked(Registration, file)
    except PermissionError:
        return None


def _read_id(results: Path) -> str | None:
    found = (read_checked_json(results / ID_FILE) or {}).get("id")
    return found if isinstance(found, str) and found.isalnum() else None
