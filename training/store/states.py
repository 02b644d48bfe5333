"""A committed step: its record, the metrics that led to it and, while they are kept, its weights and optimizer."""

import csv
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from training.store.files import remove

Part = Literal["weights", "optimizer"]
PARTS: tuple[Part, ...] = ("weights", "optimizer")
METRICS = (
    "step",
    "loss",
    "lr",
    "grad_norm",
    "tokens_seen",
    "step_seconds",
    "tokens_per_second",
    "perplexity",
    "mfu",
    "batch",
)
NORMS = ("step", "parameter", "tensor", "max", "mean", "l1", "l2")


class Record(BaseModel):
    step: int
    previous: str | None = None
    """The state whose metrics end where this one's begin, relative to this state's parent folder."""
    attempt: str
    """The attempt that wrote it, relative likewise."""
    committed: float
    seconds: float
    """Time in the steps since `previous`."""
    device_seconds: float
    """Time in all steps so far, times the ranks."""
    tokens_seen: int
    positions: dict[str, int]
    diverged: bool = False
    files: dict[str, int] = {}
    """CRC-32 of each file of the weights and the optimizer."""
    tensors: dict[str, int] = {}
    """A checksum of each weight that does not depend on how it was sharded."""


@dataclass(frozen=True)
class State:
    folder: Path

    @property
    def step(self) -> int:
        return int(self.folder.name.partition("-")[0])

    @property
    def exists(self) -> bool:
        return self.folder.exists()

    @property
    def record(self) -> Record:
        return Record.model_validate_json((self.folder / "record.json").read_bytes())

    def has(self, part: Part) -> bool:
        return (self.folder / part).exists()

    @property
    def resumable(self) -> bool:
        return self.has("optimizer") and self.has("weights")

    @property
    def diverged(self) -> bool:
        return (self.folder / "diverged").exists()

    @property
    def results(self) -> Path:
        """What was derived from this state: evaluations, exports and receipts of uploads."""
        return self.folder.parent.parent / "results" / self.folder.name

    def result(self, key: str) -> Path:
        return self.results / f"{key}.json"

    @property
    def pin(self) -> Path:
        return self.folder.parent.parent / "pins" / self.folder.name

    def resolve(self, reference: str) -> Path:
        return Path(os.path.normpath(self.folder.parent / reference))

    def reference(self, path: Path) -> str:
        return os.path.relpath(path, self.folder.parent)

    def history(self) -> list["State"]:
        """The states whose metrics, in this order, hold each step up to this one once."""
        states = [self]
        while previous := states[-1].record.previous:
            states.append(State(states[-1].resolve(previous)))
        return states[::-1]

    def damaged_files(self, parts: tuple[Part, ...], share: slice = slice(None)) -> list[str]:
        """The files that do not match their checksums. Ranks split the work with `share`."""
        try:
            files = [(name, crc) for name, crc in sorted(self.record.files.items()) if name.startswith(parts)]
        except (ValueError, FileNotFoundError):
            return ["record.json"]
        return [name for name, crc in files[share] if file_checksum(self.folder / name) != crc]

    def discard(self, damaged: list[str]) -> None:
        """Gives up what cannot be trusted any more, so that training goes back to the state before."""
        if "record.json" in damaged:
            remove(self.folder)
        remove(self.folder / "optimizer")
        if any(name.startswith("weights") for name in damaged):
            remove(self.folder / "weights")


def file_checksum(path: Path) -> int | None:
    checksum = 0
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                checksum = zlib.crc32(block, checksum)
    except FileNotFoundError:
        return None
    return checksum


def read_rows(path: Path) -> Iterator[list[str]]:
    """The whole lines of a table without a header, which a trainer may be appending to or moving."""
    try:
        with path.open(encoding="utf-8", newline="") as file:
            yield from csv.reader(line for line in file if line.endswith("\n"))
    except FileNotFoundError:
        return
