"""`python -m training.results.services.wandb_delivery FOLDER`: empties an outbox into W&B. Safe to kill at any time.

A row's number in the outbox is its `_step` in W&B, which therefore never goes back; charts are drawn against the
training `step`. A row leaves the outbox only once W&B is seen to have it, and is never sent after that.
"""

import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from training.errors import notify
from training.store.files import flush, read_json
from training.trainer.tracking.outbox import DELETED, Outbox, Row

ID_IS_USED_UP = "previously created and deleted"
CLIENT_SETTINGS = {
    "console": "off",
    "symlink": False,
    "use_dot_wandb": False,
    # These would describe this process, not the training. Without `meta`, no cloud's metadata server is asked either.
    "disable_git": True,
    "disable_code": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
    # Give up soon: the rows wait for the next try.
    "init_timeout": 30,
    "finish_timeout": 120,
    "x_graphql_retry_max": 1,
}


class Session:
    """The run, while W&B's client has it open."""

    def __init__(self, run: Any, outbox: Outbox) -> None:
        self.run, self._outbox, self._path = run, outbox, run.path
        self.exit_code = 1
        """W&B shows 0 as finished, and 1 as failed."""
        self.sent = 0
        """The number of the next row."""
        run.define_metric("step")
        run.define_metric("*", step_metric="step")

    def send(self, rows: dict[int, Row]) -> None:
        for number, row in rows.items():
            if number >= self.sent:
                self.run.log(row, step=number, commit=True)
                self.sent = number + 1

    def received(self) -> int:
        """Asks the server how many rows it has, and takes those out of the outbox."""
        count = _client().Api().run(self._path).lastHistoryStep + 1
        self._outbox.forget(count)
        return count

    def await_confirmation(self) -> None:
        """The client does not report a failed upload, and the server takes a moment to count new rows."""
        for pause in (0, 1, 3, 6):
            time.sleep(pause)
            if self.received() >= self.sent:
                return
        raise ConnectionError("the server has not confirmed them")


@contextmanager
def only_sender(folder: Path) -> Iterator[None]:
    with FileLock(folder / "delivery.lock"):
        try:
            yield
        finally:
            shutil.rmtree(folder / "draft", ignore_errors=True)


@contextmanager
def open_session(folder: Path, arguments: dict[str, Any], **settings: Any) -> Iterator[Session]:
    draft = folder / "draft"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        run = _client().init(**arguments, dir=draft, resume="allow", settings=CLIENT_SETTINGS | settings)
    except Exception as error:
        # The client may take the refusal for a passing fault, and time out. Then only its log has the reason.
        logs = (log.read_text(errors="replace") for log in draft.rglob("debug*.log"))
        if any(ID_IS_USED_UP in text for text in (str(error), *logs)):
            (folder / DELETED).touch()
        raise
    session = Session(run, Outbox(folder))
    try:
        if arguments["mode"] == "online":
            session.sent = session.received()
        yield session
    finally:
        run.finish(exit_code=session.exit_code)


def deliver(folder: Path, arguments: dict[str, Any], exit_code: int = 0) -> None:
    outbox = Outbox(folder)
    with only_sender(folder):
        while rows := outbox.take():
            if arguments["mode"] == "offline":
                outbox.forget(_write_offline(folder, arguments, rows, exit_code))
                continue
            with open_session(folder, arguments) as session:
                session.send(rows)
                session.exit_code = exit_code
            session.await_confirmation()


def _write_offline(folder: Path, arguments: dict[str, Any], rows: dict[int, Row], exit_code: int) -> int:
    """Adds a part of the run by a rename. Its name ends in the number of rows up to and including it."""
    runs = folder / "wandb"
    written = max((int(part.name.rpartition("-")[2]) for part in runs.glob("offline-run-*")), default=0)
    if written > min(rows):
        return written
    with open_session(folder, arguments) as session:
        part = Path(session.run.dir).parent
        session.send(rows)
        session.exit_code = exit_code
    for log in part.glob("*.wandb"):
        flush(log)
    runs.mkdir(exist_ok=True)
    part.rename(runs / f"{part.name}-{max(rows) + 1}")
    flush(runs)
    return max(rows) + 1


def _client() -> Any:
    try:
        import wandb
    except ImportError:
        raise RuntimeError("W&B's client is not installed: pip install wandb") from None
    return wandb


def warn(error: Exception) -> None:
    reason = str(error).replace(os.environ.get("WANDB_API_KEY") or "\0", "***")
    notify(f"warning: rows for W&B are kept and sent later: {reason}")


def main(folder: Path) -> None:
    try:
        arguments = read_json(folder / "run.json")
        exit_code = arguments.pop("exit_code", 0)
        deliver(folder, arguments, exit_code)
    except KeyboardInterrupt:
        sys.exit(1)
    except Exception as error:
        if not (folder / DELETED).exists():
            warn(error)
        sys.exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
