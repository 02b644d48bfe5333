"""The monitors of norms and of experts, the user's probes, the profiler and the FLOP counter."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from training.engine.engine import Engine
from training.engine.loop.feed import Batch
from training.model.config import is_user_model
from training.model.experts import measure_balance, routers_of, watching_routers
from training.settings.monitor import FLOP_COUNTER_WARMUP_STEPS, PROFILED_STEPS
from training.store.checkpoints import EXPERTS, NORMS, PROBES
from training.store.files import write_text
from training.store.run.spec import RunSpec
from training.trainer.probes import Probes
from training.trainer.recorder import Recorder


class Monitors:
    def __init__(self, spec: RunSpec, engine: Engine, recorder: Recorder) -> None:
        self._settings, self._engine, self._recorder = spec.settings.monitor, engine, recorder
        self._folder = spec.job.folder / "monitor"
        self._trace = self._folder / f"trace-rank-{dist.get_rank()}.json"
        self._steps_done, self._probes = 0, Probes(spec, engine)
        is_watched = not is_user_model(spec.engine) and routers_of(engine.module)
        self._expert_steps = self._settings.experts_every_steps if is_watched else None
        self._profiler: Any = None
        if self._settings.profiler and not self._trace.exists():
            self._folder.mkdir(exist_ok=True)
            self._profiler = torch.profiler.profile(
                schedule=torch.profiler.schedule(**PROFILED_STEPS, repeat=1),  # type: ignore[arg-type]
                on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(self._trace)),
                record_shapes=True,
                profile_memory=True,
            )
            self._profiler.start()

    @contextmanager
    def watching(self, step: int, batch: Batch) -> Iterator[Callable[[], None] | None]:
        """Around a step. Yields what is to be called while the gradients are there."""
        norms_due = (every := self._settings.norms_every_steps) and step % every == 0
        if self._expert_steps and step % self._expert_steps == 0:
            self._measure_experts(step, batch)
        if rows := self._probes.measure(step, batch):
            self._recorder.add_rows(PROBES, step, rows)
        started = time.perf_counter()
        yield (lambda: self._recorder.add_rows(NORMS, step, self._engine.norms())) if norms_due else None
        if self._settings.flop_counter and self._steps_done == FLOP_COUNTER_WARMUP_STEPS:
            self._count_flops(step, batch, time.perf_counter() - started)
        self._steps_done += 1
        if self._profiler:
            self._profiler.step()
            if self._steps_done == sum(PROFILED_STEPS.values()):
                self.close()

    def close(self) -> None:
        if self._profiler:
            self._profiler.stop()
            self._profiler = None

    def _measure_experts(self, step: int, batch: Batch) -> None:
        """In a pass of its own, which leaves compiled blocks alone. Rank 0 has the step's first micro-batch."""
        with watching_routers(self._engine.module) as choices:
            self._engine.sums(batch.micro_batches[0])
        self._recorder.add_rows(EXPERTS, step, [measure_balance(choices)])

    def _count_flops(self, step: int, batch: Batch, seconds: float) -> None:
        """On a second, discarded pass: torch's counter breaks operations up, which changes their rounding."""
        from torch.utils.flop_counter import FlopCounterMode

        with FlopCounterMode(display=False, depth=4) as counter:
            self._engine.dry_passes(step, batch.micro_batches)
        if dist.get_rank() == 0:
            total = counter.get_total_flops()
            summary = f"Step {step}, rank 0: {total} FLOPs, {total / seconds / 1e12:.4g} TFLOP/s"
            write_text(self._folder / "flops.txt", f"{summary}\n\n{counter.get_table()}\n")
