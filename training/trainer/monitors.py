"""The norm monitor, the profiler and the FLOP counter."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from training.engine.engine import Engine
from training.settings.operations import FLOP_COUNTER_WARMUP_STEPS, PROFILED_STEPS
from training.spec import RunSpec
from training.store.files import write_text
from training.trainer.recorder import Recorder


class Monitors:
    def __init__(self, spec: RunSpec, engine: Engine, recorder: Recorder) -> None:
        self._settings, self._engine, self._recorder = spec.settings.monitor, engine, recorder
        self._folder = spec.job.folder / "monitor"
        self._trace = self._folder / f"trace-rank-{dist.get_rank()}.json"
        self._flops = self._folder / "flops.txt"
        self._steps_done = 0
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
    def watching(self, step: int) -> Iterator[Callable[[], None] | None]:
        """Around a step. Yields what is to be called while the gradients are there."""
        every = self._settings.norms_every_steps
        counts = self._settings.flop_counter and self._steps_done == FLOP_COUNTER_WARMUP_STEPS and dist.get_rank() == 0
        with self._counting_flops(step) if counts else nullcontext():
            yield (
                (lambda: self._recorder.add_norms(step, self._engine.norms())) if every and step % every == 0 else None
            )
        self._steps_done += 1
        if self._profiler:
            self._profiler.step()
            if self._steps_done == sum(PROFILED_STEPS.values()):
                self.close()

    def close(self) -> None:
        if self._profiler:
            self._profiler.stop()
            self._profiler = None

    @contextmanager
    def _counting_flops(self, step: int) -> Iterator[None]:
        from torch.utils.flop_counter import FlopCounterMode

        started = time.perf_counter()
        with FlopCounterMode(display=False, depth=4) as counter:
            yield
        total = counter.get_total_flops()
        rate = total / (time.perf_counter() - started) / 1e12
        write_text(self._flops, f"Step {step}, rank 0: {total} FLOPs, {rate:.4g} TFLOP/s\n\n{counter.get_table()}\n")
