"""A rank's time in a forward pass, parted into computing and waiting for the weights of other ranks.

A whole step takes equally long on all ranks, since the quick ones wait for the slow. The forward pass tells them apart.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import nn


class Stopwatch:
    def __init__(self, units: list[nn.Module], device: torch.device) -> None:
        self._units, self._on_gpu = units, device.type == "cuda"
        self._marks: list[Any] = []

    @contextmanager
    def timing_first_pass(self) -> Iterator[None]:
        """FSDP gathers a unit's weights in a hook, so a mark before and after that hook encloses the wait."""
        self._marks = []
        with ExitStack() as hooks:
            for unit in self._units:
                hooks.enter_context(unit.register_forward_pre_hook(self._mark, prepend=True))
                hooks.enter_context(unit.register_forward_pre_hook(self._mark))

            def end(*_: Any) -> None:
                self._mark()
                hooks.close()

            hooks.enter_context(self._units[-1].register_forward_hook(end))
            yield

    def seconds(self) -> tuple[float, float]:
        """Of computing and of waiting. A GPU has passed all marks once the step has its loss."""
        spans = [
            start.elapsed_time(end) / 1000 if self._on_gpu else end - start for start, end in pairwise(self._marks)
        ]
        return sum(spans[1::2]), sum(spans[::2])

    def _mark(self, *_: Any) -> None:
        if self._on_gpu:  # in the GPU's own time, since the host runs ahead of it
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())
