"""The `monitor` section."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from training.settings.base import Count, Name, Section
from training.settings.user_code import built_in_or_own

PROFILED_STEPS = {"wait": 1, "warmup": 2, "active": 3}
FLOP_COUNTER_WARMUP_STEPS = 3


class Probe(Section):
    """A measurement of your own."""

    function: Annotated[str, built_in_or_own(example="my/probes.py:entropy")]
    """As `my/probes.py:entropy`. It is given the model and a batch, and returns a number or a dict of numbers."""
    every_steps: Count = 100
    """It is called before each step that is a multiple of this."""


class Monitor(Section):
    """Closer looks at training."""

    norms_every_steps: Count | None = None
    """Record the norms of each parameter and its gradient, before clipping, at each multiple of this step."""
    experts_every_steps: Count | None = 10
    """For a mixture of experts: record the balancing loss and the load on one micro-batch at each multiple of this."""
    probes: dict[Name, Probe] = Field(default={})
    """By name. Their numbers go to `probes.csv`. They change no weight. One that is added later gets a replay."""
    profiler: bool = False
    """Write a torch profiler trace per rank of steps 4 to 6."""
    flop_counter: bool = False
    """Count the FLOPs of step 4, per module."""

    @model_validator(mode="after")
    def _one_instrument(self) -> Self:
        if self.profiler and self.flop_counter:
            raise ValueError("profiler and flop_counter distort each other; switch on one at a time")
        return self

    def steps_needed(self) -> int:
        if self.profiler:
            return sum(PROFILED_STEPS.values())
        return FLOP_COUNTER_WARMUP_STEPS + 1 if self.flop_counter else 0
