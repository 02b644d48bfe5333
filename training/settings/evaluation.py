"""The `evaluation` section."""

from typing import ClassVar, Self

from pydantic import model_validator

from training.settings.base import Count, Section
from training.settings.services import Generation, Tasks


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
    rank_by: str | None = None
    """What decides the best run and step: `SOURCE/METRIC`, `TASK/METRIC`, or either part. Default: the mean loss."""
    higher_is_better: bool | None = None
    """For a metric of `rank_by` whose name does not tell."""

    legacy_values: ClassVar = {"rank_by": None, "higher_is_better": None}

    @model_validator(mode="after")
    def _inline_is_loss_only(self) -> Self:
        if self.inline and (self.tasks or self.generation):
            raise ValueError("tasks and generation need the whole model on one device, so they cannot be inline")
        return self
