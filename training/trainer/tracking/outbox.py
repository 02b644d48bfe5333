"""Logs a run to Weights & Biases: each row once, whatever happens to the job or to W&B.

New rows are numbered and put into an outbox on disk. Only processes of their own hand them to W&B's client, so that no
failure or delay of that client can reach training.
"""

import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from training.errors import notify
from training.settings.services import Wandb
from training.store.files import read_json, write_json

Row = dict[str, Any]
ROWS_PER_BATCH = 10_000
DELETED = "deleted"  # in the folder of a log whose run W&B no longer has
QUIET_CLIENT = {"WANDB_SILENT": "true", "WANDB_ERROR_REPORTING": "false"}


class Outbox:
    """Batches of rows that W&B does not have yet, each named by the number of its first row."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder / "outbox"

    def ledger(self) -> dict[str, Any]:
        """The number of `rows` that were ever put in, and what `new_rows` has noted about them."""
        return empty_ledger() | {"rows": 0} | read_json(self.folder / "ledger.json", {})

    def put(self, *measured: Iterable[Row], live: Iterable[Row] = ()) -> None:
        """Takes the `new_rows` of what was measured, and all of `live`."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / "lock", timeout=10):
            ledger = self.ledger()
            for uncommitted in [batch for batch in self._batches() if int(batch.stem) >= ledger["rows"]]:
                uncommitted.unlink()
            if not (rows := [*live, *new_rows(ledger, *measured)]):
                return
            for start in range(0, len(rows), ROWS_PER_BATCH):
                write_json(self.folder / f"{ledger['rows'] + start:012}.json", rows[start : start + ROWS_PER_BATCH])
            # This commits the batches. After a crash before it, they are made again.
            write_json(self.folder / "ledger.json", ledger | {"rows": ledger["rows"] + len(rows)})

    def pending(self) -> list[Path]:
        committed = self.ledger()["rows"]
        return [batch for batch in self._batches() if int(batch.stem) < committed]

    def take(self, start: int = 0) -> dict[int, Row]:
        """By number, the rows of the oldest whole batches that begin at `start` or later."""
        rows: dict[int, Row] = {}
        for batch in self.pending():
            if int(batch.stem) >= start and len(rows) < ROWS_PER_BATCH:
                rows |= enumerate(read_json(batch), int(batch.stem))
        return rows

    def forget(self, received: int) -> None:
        """Drops the batches that lie wholly among the first `received` rows."""
        batches = self.pending()
        ends = [*(int(batch.stem) for batch in batches[1:]), self.ledger()["rows"]]
        for batch, end in zip(batches, ends, strict=False):
            if end <= received:
                batch.unlink()

    def _batches(self) -> list[Path]:
        return sorted(self.folder.glob("[0-9]*.json"))


def empty_ledger(step: int = 0) -> dict[str, Any]:
    """The last training step, per evaluated metric its steps, and per monitored value its last step."""
    return {"step": step, "evaluated": {}, "monitored": {}}


def new_rows(
    ledger: dict[str, Any], metrics: Iterable[Row], evaluations: Iterable[Row], monitored: Iterable[Row] = ()
) -> list[Row]:
    """W&B's rows for whatever the ledger does not know yet, and does from now on."""
    return [*_new_steps(metrics, ledger), *_new_monitored(monitored, ledger), *_new_evaluations(evaluations, ledger)]


def _new_monitored(monitored: Iterable[Row], ledger: dict[str, Any]) -> Iterator[Row]:
    for row in monitored:
        step, last = row["step"], ledger["monitored"]
        if values := {key: value for key, value in row.items() if key != "step" and step > last.get(key, -1)}:
            last |= dict.fromkeys(values, step)
            yield {"step": step} | values


def _new_steps(metrics: Iterable[Row], ledger: dict[str, Any]) -> Iterator[Row]:
    for row in metrics:
        if (step := int(row["step"])) > ledger["step"]:
            ledger["step"] = step
            numbers = {key: value for key, value in row.items() if key != "step" and isinstance(value, int | float)}
            yield {"step": step} | {f"train/{key}": value for key, value in numbers.items()}


def _new_evaluations(evaluations: Iterable[Row], ledger: dict[str, Any]) -> list[Row]:
    known = defaultdict(set, {key: set(steps) for key, steps in ledger["evaluated"].items()})
    by_step: dict[int, Row] = {}
    for row in evaluations:
        step, key = int(row["step"]), f"{row['split']}/{row['source']}/{row['metric']}"
        if step not in known[key]:
            known[key].add(step)
            by_step.setdefault(step, {"step": step})[key] = row["value"]
    ledger["evaluated"] = {key: sorted(steps) for key, steps in known.items()}
    return [by_step[step] for step in sorted(by_step)]


def mode_of(settings: Wandb) -> str:
    """`WANDB_MODE` can hold back what the settings would send, but never sends what they hold back."""
    modes = {settings.mode, os.environ.get("WANDB_MODE", "").replace("dryrun", "offline")}
    return next(mode for mode in ("disabled", "offline", "online") if mode in modes)


def start_process(module: str, *arguments: Path | str) -> subprocess.Popen[bytes]:
    """One of `training.results.services`, from the same source as this process, which may run from a snapshot."""
    python_path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, "-P", "-m", f"training.results.services.{module}", *arguments],
        stdin=subprocess.DEVNULL,
        env={**QUIET_CLIENT, **os.environ, "PYTHONPATH": python_path},
    )


class WandbLog:
    """One run's log, shared by all processes that use the same `folder`."""

    def __init__(self, settings: Wandb, *, run_id: str, run_name: str, config: dict[str, Any], folder: Path) -> None:
        self.folder, self.mode = folder.absolute(), mode_of(settings)
        self.outbox = Outbox(self.folder)
        if self.mode == "online" and _awaits_sync(self.folder):  # W&B takes a run's rows only in order
            notify(f"warning: run {run_name} stays offline until `wandb sync` has uploaded {self.folder}/wandb/*")
            self.mode = "offline"
        name = (settings.name or "{run}").replace("{run}", run_name)
        self.arguments = settings.model_dump() | {"id": run_id, "name": name, "config": config, "mode": self.mode}
        """Those of `wandb.init`."""

    def deliver(self, exit_code: int = 0) -> bool:
        """Whether W&B has all rows afterwards. It shows an `exit_code` of 0 as finished, and 1 as failed."""
        if self.outbox.pending():
            write_json(self.folder / "run.json", self.arguments | {"exit_code": exit_code})
            start_process("wandb_delivery", self.folder).wait()
        return not self.outbox.pending()


def _awaits_sync(folder: Path) -> bool:
    return any(not any(part.glob("*.synced")) for part in folder.glob("wandb/offline-run-*"))


@contextmanager
def as_warning() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        notify(f"warning: logging to W&B failed, and the run goes on: {error!r}")
