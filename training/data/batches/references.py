"""The log-probabilities that the starting model gives to preference pairs. Each is computed once, and kept."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_hexdigest

from training.data.batches.samples import NO_LOSS, MicroBatch
from training.fingerprint import fingerprint
from training.store.files import read_checked_json, write_checked_json

PAIRS_PER_FILE = 1024


class References:
    """A pair is known by its tokens, so runs with other data, lengths or orders find what they have in common.

    A folder belongs to one starting model and one way to round. A damaged file counts as missing.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._known: dict[str, list[float]] = {}
        self._files: list[str] = []
        self._unsaved: dict[str, list[float]] = {}
        for file in sorted(self.folder.glob("pairs-*.json")):
            if content := read_checked_json(file):
                self._known |= content
                self._files.append(file.name)

    def attach(self, batch: MicroBatch) -> MicroBatch:
        return replace(batch, reference=np.array([self._known[key] for key in _keys(batch)], np.float32).ravel())

    def missing(self, pairs: Iterable[MicroBatch]) -> Iterator[MicroBatch]:
        """Those that are yet to be computed. Each micro-batch holds one pair."""
        return (pair for pair in pairs if _keys(pair)[0] not in self._known)

    def add(self, pair: MicroBatch, log_probs: list[float], *, saves: bool = True) -> None:
        [key] = _keys(pair)
        self._known[key] = log_probs
        if saves:
            self._unsaved[key] = log_probs
        if len(self._unsaved) >= PAIRS_PER_FILE:
            self.save()

    def save(self) -> None:
        if self._unsaved:
            self._files.append(f"pairs-{fingerprint(list(self._unsaved))}.json")
            write_checked_json(self.folder / self._files[-1], self._unsaved)
            self._unsaved = {}

    def covers(self, demand: str, step: int) -> bool:
        """Whether all pairs after this step are there. It spares a resume from reading them to find out."""
        noted = read_checked_json(self.folder / f"covered-{demand}.json")
        return noted is not None and noted["after"] <= step and set(noted["files"]) <= set(self._files)

    def note_covered(self, demand: str, step: int) -> None:
        write_checked_json(self.folder / f"covered-{demand}.json", {"after": step, "files": self._files})


def _keys(batch: MicroBatch) -> list[str]:
    """A hash per pair. It stops at each row's last target, since the padding depends on the other rows."""
    ends = [np.flatnonzero(targets != NO_LOSS).max(initial=-1) + 1 for targets in batch.targets]
    rows = [
        xxh3_64_hexdigest(ids[:end].tobytes() + targets[:end].tobytes())
        for ids, targets, end in zip(batch.input_ids, batch.targets, ends, strict=True)
    ]
    return [chosen + rejected for chosen, rejected in zip(rows[::2], rows[1::2], strict=True)]
