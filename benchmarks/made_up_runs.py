"""Stands in for the trainer where thousands of commits are needed: the real store, with a few bytes for tensors."""

import time
import zlib
from collections.abc import Iterator

from training.fingerprint import fingerprint
from training.store.attempts import Job
from training.store.checkpoints import COLUMNS, METRICS, PARTS, Checkpoint, Record, format_rows
from training.store.commit import commit
from training.store.retention import Claim, prune
from training.store.trajectory import Trajectory


def loss_at(trajectory: Trajectory, step: int, ranks: int, before: str) -> str:
    """Like real training outside `exact`: it depends on the step, on the ranks and on all that came before."""
    return str(int(fingerprint(trajectory.name(step), ranks, before), 16) % 10**9)


def train(
    claim: Claim, ranks: int, every: int, until: int | None = None, origin: Checkpoint | None = None
) -> Iterator[Checkpoint]:
    """From the newest checkpoint that can be resumed. Yields each one that it commits."""
    trajectory = claim.trajectory
    parent = trajectory.resume_checkpoint() or origin
    done, loss = (parent.step, (parent.folder / "weights" / "bits").read_text()) if parent else (0, "")
    attempt = Job.of(trajectory).begin_attempt("1", ranks, done)
    rows: list[dict] = []
    holding: list[Checkpoint] | None = None
    for step in range(done + 1, min(until or trajectory.steps, trajectory.steps) + 1):
        loss = loss_at(trajectory, step, ranks, loss)
        rows.append(dict.fromkeys(COLUMNS[METRICS], 1) | {"step": step, "loss": loss})
        if step % every and step not in (trajectory.steps, until, *claim.branches):
            continue
        draft = attempt.staging / str(step)
        for part in PARTS:
            (draft / part).mkdir(parents=True)
            (draft / part / "bits").write_text(loss)
        (draft / METRICS).write_text(format_rows(COLUMNS[METRICS], rows))
        files = {f"{part}/bits": zlib.crc32(loss.encode()) for part in PARTS}
        counts: dict = {"seconds": 1, "device_seconds": step, "tokens_seen": step, "positions": {}}
        record = Record(step=step, committed=time.time(), files=files, tensors={"all": int(loss)}, **counts)
        parent, rows = commit(trajectory, attempt, draft, record, parent), []
        holding = prune(claim, holding and [*holding, parent])
        yield parent
    attempt.fence()
