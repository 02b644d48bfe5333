"""The job that trains a run, and its attempts: one for each time that its processes were started."""

import os
import shutil
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from training.store.checkpoints import Checkpoint
from training.store.files import ASIDE_PREFIX, aside, names_in, read_checked_json, write_checked_json, write_json
from training.store.trajectory import AGAIN, Trajectory

RESERVE_BYTES = 1 << 18


@dataclass(frozen=True)
class Attempt:
    folder: Path

    @classmethod
    def that_wrote(cls, checkpoint: Checkpoint) -> "Attempt | None":
        return cls(checkpoint.resolve(record.attempt)) if (record := checkpoint.record) else None

    @property
    def staging(self) -> Path:
        """Everything that the attempt commits is written here first. A later attempt takes this folder away."""
        return self.folder / "staging"

    @property
    def fenced(self) -> bool:
        """Whether it has been shut out, and can commit nothing any more."""
        return not self.staging.is_dir()

    def fence(self) -> None:
        """Puts a file in the staging folder's place, after which an orphaned rank can neither write nor commit."""
        self.release_room()
        while not self.staging.is_file():
            try:
                self.staging.rename(aside(self.staging))
                self.staging.open("x").close()
            except FileNotFoundError:
                self.staging.touch()
            except OSError:
                if not self.staging.is_dir():  # else the orphan made it anew in between
                    raise
        for leftover in self.folder.glob(f"{ASIDE_PREFIX}*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def release_room(self) -> None:
        """Frees the room that was set aside at its start, so that even a full disk takes the notes that say so."""
        (self.folder / "reserve").unlink(missing_ok=True)

    def log(self, rank: int = 0) -> Path:
        return self.folder / f"rank-{rank}.log"

    def note(self, name: str) -> dict[str, Any]:
        """Such as `start`, `setup`, `progress` or `ending`; empty if it has not been written."""
        return read_checked_json(self.folder / f"{name}.json") or {}

    def write_note(self, name: str, /, **values: Any) -> None:
        write_json(self.folder / f"{name}.json", values)

    def report_fault(self, rank: int, reason: str, message: str) -> None:
        self.release_room()
        self.write_note(f"fault-{rank}", reason=reason, message=message, rank=rank, time=time.time())

    def first_fault(self) -> dict[str, Any]:
        """The cause: once one rank fails, the others fail for want of it."""
        faults = filter(None, map(read_checked_json, self.folder.glob("fault-*.json")))
        return min(faults, key=lambda fault: (fault["reason"] == "lost rank", fault["time"]), default={})


@dataclass(frozen=True)
class Job:
    folder: Path

    @classmethod
    def of(cls, trajectory: Trajectory) -> "Job":
        return cls(trajectory.lineage / "jobs" / trajectory.job_key)

    @property
    def submission(self) -> dict[str, Any]:
        """How the latest job was started; empty if none ever was."""
        return read_checked_json(self.folder / "submission.json") or {}

    def note_submission(self, submission: dict[str, Any]) -> None:
        write_json(self.folder / "submission.json", submission)

    def note_end(self, submission: dict[str, Any], state: str) -> None:
        """Records that the job will not start again, after which nobody needs to ask the scheduler about it."""
        write_json(self.folder / "end.json", {"submission": _submitted(submission), "state": state})

    def known_end(self, submission: dict[str, Any]) -> str | None:
        noted = read_checked_json(self.folder / "end.json") or {}
        return noted["state"] if noted.get("submission") == _submitted(submission) else None

    @property
    def stop_request(self) -> Path:
        return self.folder / "stop"

    @property
    def failure(self) -> Path:
        """Holds the reason once restarts have been given up."""
        return self.folder / "failure.txt"

    @property
    def is_replay(self) -> bool:
        return AGAIN in self.folder.name

    @property
    def refusal(self) -> Path:
        """Holds the reason once a replay has found that it cannot give the run's bits."""
        return self.folder / "refusal.txt"

    @property
    def first_unaudited_step(self) -> int | None:
        """The steps before it have been followed by a clean audit. None if the job makes no audits."""
        return (read_checked_json(self.folder / "audited.json") or {}).get("before")

    def note_audited(self, before: int | None, attempt: Attempt) -> None:
        write_checked_json(self.folder / "audited.json", {"before": before}, attempt.staging)

    def attempts(self) -> list[Attempt]:
        folder = self.folder / "attempts"
        return [Attempt(folder / name) for name in names_in(folder) if name.isdigit()]

    def begin_attempt(self, job_id: str, ranks: int, step: int) -> Attempt:
        """`step` is the one that it is going to resume from."""
        earlier = self.attempts()
        for attempt in earlier[-1:]:  # each has fenced the one before
            attempt.fence()
        number = int(earlier[-1].folder.name) + 1 if earlier else 1  # the first ones may have been purged
        attempt = Attempt(self.folder / "attempts" / f"{number:05d}")
        attempt.folder.mkdir(parents=True)
        attempt.staging.mkdir()
        (attempt.folder / "reserve").write_bytes(os.urandom(RESERVE_BYTES))  # zeros might be compressed away
        token = self.submission.get("token")
        attempt.write_note("start", job_id=job_id, ranks=ranks, step=step, started=time.time(), token=token)
        return attempt


def _submitted(submission: dict[str, Any]) -> list[str | None]:
    return [submission.get("token"), submission.get("job_id")]


def setup_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """The hardware, packages and backends that it was trained with; empty if that is lost."""
    return attempt.note("setup") if (attempt := Attempt.that_wrote(checkpoint)) else {}


def findings_in(attempts: Iterable[Attempt], note: str, key: str) -> list[dict[str, Any]]:
    """What the attempts list under this key of a note, each with the id of its job."""
    return [
        found | {"job_id": attempt.note("start").get("job_id")}
        for attempt in attempts
        for found in attempt.note(note).get(key, [])
    ]
