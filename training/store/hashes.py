"""Content hashes of input files, cached by size and modification time."""

import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from training.errors import UserError
from training.fingerprint import file_digest
from training.store.entries import committing, is_whole
from training.store.files import read_checked_json, write_json
from training.store.store import Store

Stamp = tuple[int, int]
_SAVE_SECONDS = 60


def stamp(path: Path | str) -> Stamp:
    try:
        status = Path(path).stat()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    return status.st_size, status.st_mtime_ns


def require_unchanged(stamps: dict[str, Stamp]) -> None:
    for path, expected in stamps.items():
        if stamp(path) != tuple(expected):
            raise UserError(f"{path} changed after it was hashed; run the same command again")


def write_once(entry: Path, stamps: dict[str, Stamp], fill: Callable[[Path], object]) -> None:
    """An entry is named by the content of its input files, so it is kept only if they were the same throughout."""
    if not is_whole(entry):
        require_unchanged(stamps)
        with committing(entry) as draft:
            fill(draft)
            require_unchanged(stamps)


class Hashes:
    def __init__(self, store: Store) -> None:
        self._file = store.root / "hashes.json"
        # Files beside the store are known by a relative name, and may move with it. Many folders may link to it.
        self._beside, self._beside_link = f"{store.root.resolve().parent}/", f"{store.root.parent}/"
        self._known: dict[str, list] = read_checked_json(self._file) or {}
        self._fresh: dict[str, list] = {}

    def get(self, path: str, current: Stamp) -> str | None:
        # If the store is a link, names in format 1 are relative to the folder that holds the link.
        name, earlier_name = path.removeprefix(self._beside), path.removeprefix(self._beside_link)
        *stamped, digest = self._known.get(name) or self._known.get(earlier_name) or [None]
        return digest if tuple(stamped) == current else None

    def names_of(self, digests: Collection[str]) -> list[tuple[str, str]]:
        """Each of these contents with each path at which it has ever been seen."""
        return [(known[-1], path) for path, known in self._known.items() if known[-1] in digests]

    def update(self, paths: Iterable[str], *, save: bool) -> None:
        """Hashes the files that are not known as they are now. With `save`, that survives an interruption."""
        stale, saved = [path for path in paths if self.get(path, stamp(path)) is None], time.monotonic()
        with ThreadPoolExecutor(8) as pool:
            for path, known in zip(stale, pool.map(_hash, stale), strict=True):
                name = path.removeprefix(self._beside)
                self._fresh[name] = self._known[name] = known
                if save and time.monotonic() - saved > _SAVE_SECONDS:
                    self.save()
                    saved = time.monotonic()
        if save:
            self.save()

    def save(self) -> None:
        if self._fresh:
            with FileLock(self._file.with_suffix(".lock")):
                write_json(self._file, (read_checked_json(self._file) or {}) | self._fresh)


def _hash(path: str) -> list:
    before = stamp(path)
    try:
        digest = file_digest(Path(path))
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    require_unchanged({path: before})
    return [*before, digest]
