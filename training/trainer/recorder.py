"""The metrics since the last commit. They are written into the draft of the next checkpoint, and committed with it."""

import time
from pathlib import Path
from typing import Any

import torch.distributed as dist

from training.engine.engine import Engine, StepResult
from training.engine.loop.feed import Batch
from training.engine.loop.schedule import batch_number
from training.evaluation.scores.loss import cross_entropy_of, perplexity
from training.model.precision import COMPUTE_DTYPE
from training.store.attempts import Attempt
from training.store.checkpoints import DIGEST, METRICS, Checkpoint, Record, format_table
from training.store.run.spec import RunSpec
from training.trainer.digest import Digest
from training.trainer.flops import flops_per_token, mfu_per_speed

PROGRESS_SECONDS = 1
LOG_SECONDS = 10


class Recorder:
    """Every rank keeps the counts; rank 0 writes."""

    def __init__(self, spec: RunSpec, attempt: Attempt, engine: Engine, resumed: Checkpoint | None) -> None:
        self._spec, self._trajectory, self._attempt = spec, spec.trajectory, attempt
        self._writes, self._ranks = dist.get_rank() == 0, dist.get_world_size()
        self._mfu_per_speed: float | None = None
        if self._writes and not spec.engine.sample.is_sampled:  # grpo computes fewer tokens than it trains on
            counted = spec.checked().get("model", {})
            flops = counted.get("flops_per_token") or flops_per_token(engine.module, spec.engine.sequence_length)
            dtype = COMPUTE_DTYPE[engine.backends.precision]
            self._mfu_per_speed = mfu_per_speed(flops, engine.device, dtype, self._ranks)
        record = resumed.record if resumed else None
        self._tokens_seen = record.tokens_seen if record else 0
        self._device_seconds = record.device_seconds if record and record.step > self._trajectory.start else 0.0
        self._positions: dict[str, int] = {}
        self._drafts, self._seconds = 0, 0.0
        self._rows: list[tuple[dict[str, Any], Digest]] = []
        self._latest: dict[str, Any] = {}
        self._pace: float | None = None
        self._clock = self._progress_at = self._logged_at = 0.0
        self._open_draft()

    def start_clock(self) -> None:
        self._clock = time.perf_counter()

    def add_step(self, step: int, lr: float, batch: Batch, result: StepResult, digest: Digest) -> None:
        now = time.perf_counter()
        seconds = now - self._clock
        self._seconds += seconds
        self._device_seconds += seconds * self._ranks
        self._tokens_seen += batch.tokens
        self._positions = batch.positions
        if not self._writes:
            return
        speed = batch.tokens / seconds
        # The first step includes warming up, so the second replaces it in the estimate.
        self._pace = 0.8 * self._pace + 0.2 * seconds if self._pace else seconds if self._latest else None
        nats = cross_entropy_of(self._spec, result.parts | {"loss": result.loss})
        self._latest = {
            "step": step,
            "loss": result.loss,
            "lr": lr,
            "grad_norm": result.grad_norm,
            "tokens_seen": self._tokens_seen,
            "step_seconds": round(seconds, 6),
            "tokens_per_second": round(speed, 1),
            "perplexity": None if nats is None else perplexity(nats),
            "mfu": self._mfu_per_speed and float(f"{speed * self._mfu_per_speed:.4g}"),
            "batch": batch_number(self._trajectory, step),
            **batch.metrics,
            **result.parts,
        }
        for table, rows in batch.tables.items():
            self.add_rows(table, step, rows)
        self._rows.append((self._latest, digest))
        if now - self._progress_at > PROGRESS_SECONDS:
            self._progress_at = now
            self.write_progress()
        if now - self._logged_at > LOG_SECONDS:
            self._logged_at = now
            print(f"step {step}  loss {result.loss:.4f}  lr {lr:.3g}  {speed:,.0f} tokens/s", flush=True)

    def add_rows(self, table: str, step: int, rows: list[dict[str, Any]]) -> None:
        if self._writes:
            self._append(table, [row | {"step": step} for row in rows])

    def write_progress(self) -> None:
        self._flush(waits=False)
        if self._latest:
            left = self._pace and self._pace * (self._trajectory.steps - self._latest["step"])
            self._attempt.write_note("progress", **self._latest, eta_seconds=left, time=time.time())

    def close_draft(self, step: int, awaited: list[str], *, diverged: bool) -> tuple[Path, Record]:
        """Hands the draft over to become the step's checkpoint, and begins the next."""
        self._flush(waits=True)
        record = Record(
            step=step,
            committed=time.time(),
            seconds=self._seconds,
            device_seconds=self._device_seconds,
            tokens_seen=self._tokens_seen,
            positions=self._positions,
            diverged=diverged,
            awaited=awaited,
        )
        draft, self._seconds = self._draft, 0.0
        self._open_draft()
        return draft, record

    def _open_draft(self) -> None:
        self._drafts += 1
        self._draft = self._attempt.staging / f"{self._drafts:09d}"
        if self._writes:
            self._draft.mkdir()

    def _flush(self, *, waits: bool) -> None:
        """A GPU may still be at the last update. Unless it `waits`, that row stays for the next time."""
        if ready := [row | {DIGEST: str(digest)} for row, digest in self._rows if waits or digest.has_arrived]:
            self._append(METRICS, ready)
            del self._rows[: len(ready)]

    def _append(self, name: str, rows: list[dict[str, Any]]) -> None:
        with (self._draft / name).open("a", encoding="utf-8", newline="") as file:
            file.write(format_table(name, rows, header=not file.tell()))
