"""The `checkpoint` and `export` sections. Neither changes the weights."""

from typing import ClassVar, Literal

from training.settings.base import Count, Natural, NonNegative, Positive, Section


class Checkpointing(Section):
    """When checkpoints are saved and which are kept. One is always saved at the last step and on a stop."""

    every_steps: Count | None = None
    """Save at each multiple of this step."""
    every_minutes: Positive | None = 30
    """Save when this long has passed since the last save."""
    keep_last: Count = 2
    """How many of the newest checkpoints keep their weights and optimizer."""
    keep_best: Natural = 0
    """How many evaluated steps with the lowest validation loss keep their weights."""
    keep_every_steps: Count | None = None
    """Save each multiple of this step and keep it."""
    final_optimizer: bool = True
    """Keep the optimizer's state at the last step. Without it the run cannot be extended from there."""
    restore_hours: NonNegative = 1
    """Device-hours that a replay may take unasked: for a step that is not kept, a new question, or lost files."""


class Export(Section):
    """What goes into `runs/RUN/model/`."""

    which: Literal["last", "best"] = "last"
    """The last step, or the evaluated step with the lowest validation loss."""
    merge_adapter: bool = False
    """Fold a LoRA adapter into its base and export a whole model."""
    ema: bool = False
    """Export the moving average that `train.ema` keeps, instead of the trained weights."""

    legacy_values: ClassVar = {"ema": False}
