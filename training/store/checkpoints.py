"""A committed step: its record, the metrics since its parent and, while they are kept, its weights and optimizer.

Its bits and its parent never change. Only its parts come and go: they are pruned, and can be trained again.
"""

import csv
import io
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from training.errors import UserError
from training.store.files import file_checksum, names_in, read_checked, remove

Part = Literal["weights", "optimizer"]
PARTS: tuple[Part, ...] = ("weights", "optimizer")
Row = dict[str, str]
METRICS, NORMS, EXPERTS, PROBES = "metrics.csv", "norms.csv", "experts.csv", "probes.csv"
ANSWERS = "answers.csv"
COLUMNS = {
    METRICS: (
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
    ),
    NORMS: ("step", "parameter", "tensor", "max", "mean", "l1", "l2"),
    EXPERTS: ("step", "balancing_loss", "max_load", "min_load"),
    PROBES: ("step", "name", "value"),
    ANSWERS: ("step", "group", "reward", "advantage", "tokens", "cut_off", "rewards", "prompt", "answer"),
}
DIGEST = "digest"  # the last column of the metrics, which a stored step may lack
FORMAT_1_FOLDER = "steps"


class Record(BaseModel, frozen=True):
    step: int
    previous: str | None = None
    """The parent: the checkpoint whose metrics end where this one's begin. Relative to the folder around this one."""
    attempt: str = ""
    """The attempt that wrote it, relative likewise."""
    committed: float
    seconds: float
    """Time in the steps since the parent."""
    device_seconds: float
    """Time in all steps so far, times the ranks."""
    tokens_seen: int
    positions: dict[str, int]
    diverged: bool = False
    files: dict[str, int] = {}
    """CRC-32 of each file of the weights and the optimizer."""
    tensors: dict[str, int] = {}
    """A checksum of each weight that does not depend on how it was sharded."""
    tables: dict[str, int] | None = None
    """CRC-32 of each table. Format 1 has none."""
    awaited: list[str] = []
    """The keys of the results that were to be derived from this step."""


class Link(NamedTuple):
    """The part of a record that is needed to walk from a checkpoint through its parents."""

    parent: "Checkpoint | None"
    diverged: bool
    tables: dict[str, int] | None


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    @cached_property
    def step(self) -> int:
        return int(self.folder.name.partition("-")[0])

    @cached_property
    def lineage(self) -> Path:
        return self.folder.parent.parent

    @property
    def name(self) -> str:
        """Within its lineage."""
        return "/".join(self.folder.parts[-2:])

    @property
    def is_format_1(self) -> bool:
        return self.folder.parent.name == FORMAT_1_FOLDER

    @property
    def record(self) -> Record | None:
        """None if it is missing or damaged."""
        return _read_record(self, self._record_stamp())

    @property
    def link(self) -> Link | None:
        return _read_link(self, self._record_stamp())

    @property
    def diverged(self) -> bool:
        return bool((link := self.link) and link.diverged)

    @property
    def parent_step(self) -> int:
        """0 if it has no parent, or if its record is lost."""
        return link.parent.step if (link := self.link) and link.parent else 0

    def occupies(self, part: Part) -> bool:
        """Whether the part takes up room, whole or not."""
        return os.path.exists(f"{self.folder}/{part}")  # noqa: PTH110 (faster, and pruning asks thousands)

    def has(self, part: Part) -> bool:
        return self.occupies(part) and not self.missing_files(part)

    @property
    def resumable(self) -> bool:
        return self.has("optimizer") and self.has("weights")

    def missing_files(self, part: Part) -> list[str]:
        if (record := self.record) is None:
            return ["record.json"]
        present = {f"{part}/{name}" for name in names_in(self.folder / part)}
        return [name for name in record.files if name.startswith(part) and name not in present]

    def damaged_files(self, parts: tuple[Part, ...], share: slice = slice(None)) -> list[str]:
        """The files that do not match their checksums. Ranks split the work with `share`."""
        if (record := self.record) is None:
            return ["record.json"]
        files = [(name, crc) for name, crc in sorted(record.files.items()) if name.startswith(parts)]
        return [name for name, crc in files[share] if file_checksum(self.folder / name) != crc]

    def discard(self, damaged: list[str]) -> None:
        """Gives up the parts that cannot be trusted any more, so that training goes back to an earlier checkpoint."""
        remove(self.folder / "optimizer")
        if not all(name.startswith("optimizer") for name in damaged):
            remove(self.folder / "weights")

    def table(self, name: str, after: int) -> bytes | None:
        """The table of the steps after `after`, which is the parent's step. None if it is lost or damaged."""
        try:
            content = (self.folder / name).read_bytes()
        except FileNotFoundError:
            content = b""
        return content if self.fits(name, content, after) else None

    def fits(self, table: str, content: bytes, after: int) -> bool:
        if (link := self.link) and link.tables is not None:
            return zlib.crc32(content) == link.tables.get(table, zlib.crc32(b""))
        return table != METRICS or content.count(b"\n") - content.startswith(b"step,") == self.step - after

    @cached_property
    def results(self) -> Path:
        """What was derived from these bits: evaluations, exports and receipts of uploads."""
        return self.lineage / "results" / self.folder.name

    def result(self, key: str) -> Path:
        return self.results / f"{key}.json"

    @property
    def pin(self) -> Path:
        return self.lineage / "pins" / self.folder.name

    def resolve(self, reference: str) -> Path:
        return Path(os.path.normpath(f"{self.folder}/../{reference}"))

    def reference(self, path: Path) -> str:
        return os.path.relpath(path, self.folder.parent)

    def _record_stamp(self) -> tuple[int, int] | None:
        try:
            status = os.stat(f"{self.folder}/record.json")  # noqa: PTH116
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_ctime_ns


class DamagedCheckpoint(UserError):
    def __init__(self, checkpoint: Checkpoint, files: list[str]) -> None:
        super().__init__(
            f"the checkpoint of step {checkpoint.step} is damaged ({', '.join(files[:3])} in {checkpoint.folder}) and "
            "was dropped; where it is needed, the same command trains it again from the one before"
        )


@lru_cache(maxsize=64)  # a record lists each rank's files, so thousands would fill the memory
def _read_record(checkpoint: Checkpoint, _stamp: object) -> Record | None:
    return read_checked(Record, checkpoint.folder / "record.json")


@lru_cache(maxsize=100_000)
def _read_link(checkpoint: Checkpoint, stamp: object) -> Link | None:
    if (record := _read_record(checkpoint, stamp)) is None:
        return None
    parent = Checkpoint(checkpoint.resolve(record.previous)) if record.previous else None
    return Link(parent, record.diverged, record.tables)


def lineage_checkpoints(lineage: Path) -> list[Checkpoint]:
    return [Checkpoint(folder) for folder in sorted(lineage.glob(f"{FORMAT_1_FOLDER}*/[0-9]*"))]


def parse_rows(table: str, content: bytes) -> list[Row]:
    """The whole lines of a table, which a trainer may be appending to. Format 1 has no header."""
    csv.field_size_limit(max(csv.field_size_limit(), len(content)))  # a prompt may be long
    text = content[: content.rfind(b"\n") + 1].decode(errors="replace")
    return list(csv.DictReader(io.StringIO(text), None if text.startswith("step,") else COLUMNS.get(table)))


def read_rows(folder: Path, table: str) -> list[Row]:
    """Empty if it is not there, as when a draft has just been committed."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return parse_rows(table, (folder / table).read_bytes())
    return []


def format_rows(columns: Sequence[str], rows: Iterable[Mapping[str, Any]], *, header: bool = True) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, extrasaction="ignore", lineterminator="\n")
    if header:
        writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def format_table(table: str, rows: Iterable[Mapping[str, Any]], *, header: bool = True) -> str:
    """One of `COLUMNS`. The metrics also have a column for each part of the objective, and the digest."""
    rows = list(rows)
    found = dict.fromkeys(name for row in rows for name in row) if table == METRICS else {}
    return format_rows(sorted(dict.fromkeys(COLUMNS[table]) | found, key=DIGEST.__eq__), rows, header=header)
