"""Settings that say what is kept and observed. None of them changes the weights."""

from typing import Literal, Self

from pydantic import model_validator

from training.settings.base import Count, Natural, Positive, Section
from training.settings.services import Generation, Tasks

PROFILED_STEPS = {"wait": 1, "warmup": 2, "active": 3}
FLOP_COUNTER_WARMUP_STEPS = 3


class Checkpoint(Section):
    """When resume states are saved and which are kept. One is always saved at the last step and on a stop."""

    every_steps: Count | None = None
    """Save at each multiple of this step."""
    every_minutes: Positive | None = 30
    """Save when this long has passed since the last save."""
    keep_last: Count = 2
    """How many of the newest resume states stay."""
    keep_best: Natural = 0
    """How many evaluated steps with the lowest validation loss keep their weights."""
    keep_every_steps: Count | None = None
    """Save each multiple of this step and keep it."""
    final_optimizer: bool = True
    """Keep the optimizer's state at the last step. Without it the run cannot be extended from there."""


class Evaluation(Section):
    """What is measured on the validation sources as training goes, and on the test sources at the end."""

    every_steps: Count | None = None
    """Evaluate at each multiple of this step. The last step is always evaluated."""
    at_start: bool = False
    """Also evaluate before the first step."""
    samples: Count | None = None
    """How many sequences of each source are used, the same ones every time. Default: all."""
    micro_batch_size: Count = 4
    """Sequences per forward pass."""
    inline: bool = False
    """Let the trainer evaluate on its own allocation instead of queueing a job."""
    tasks: Tasks | None = None
    """lm-evaluation-harness tasks to score."""
    generation: Generation | None = None
    """Fixed prompts to continue."""

    @model_validator(mode="after")
    def _inline_is_loss_only(self) -> Self:
        if self.inline and (self.tasks or self.generation):
            raise ValueError("tasks and generation need the whole model on one device, so they cannot be inline")
        return self


class Monitor(Section):
    """Closer looks at training."""

    norms_every_steps: Count | None = None
    """Record the norms of each parameter and its gradient, before clipping, at each multiple of this step."""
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


class Export(Section):
    """What goes into `runs/RUN/model/`."""

    which: Literal["last", "best"] = "last"
    """The last step, or the evaluated step with the lowest validation loss."""
    merge_adapter: bool = False
    """Fold a LoRA adapter into its base and export a whole model."""
