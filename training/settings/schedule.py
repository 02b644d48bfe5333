"""Settings of the learning-rate schedule."""

from typing import Literal, Self

from pydantic import model_validator

from training.settings.base import Count, Natural, NonNegative, Positive, Section, Share

# Settings that only some schedules read. Elsewhere they would silently do nothing, so they are refused.
_READ_BY = {
    "min_lr": ("cosine", "linear", "wsd"),
    "min_lr_ratio": ("cosine", "linear", "wsd"),
    "decay_until_step": ("cosine", "linear"),
    "gamma": ("epoch_decay",),
    "cooldown_steps": ("wsd",),
}


class Schedule(Section):
    """How the learning rate moves: a linear warm-up to `optimizer.lr`, then the named shape."""

    name: Literal["cosine", "constant", "linear", "epoch_decay", "wsd"] = "cosine"
    """The shape after the warm-up. `wsd` stays at the peak and falls linearly over the last steps."""
    warmup_steps: Natural | None = None
    """Length of the warm-up. Default: none."""
    warmup_ratio: Share | None = None
    """Length of the warm-up as a share of the run, instead of `warmup_steps`."""
    warmup_start_lr: NonNegative = 0
    """The learning rate of the first step of a warm-up."""
    min_lr: NonNegative | None = None
    """Where the decay ends. Default: 0."""
    min_lr_ratio: Share | None = None
    """Where the decay ends as a share of the peak, instead of `min_lr`."""
    decay_until_step: Count | None = None
    """When `min_lr` is reached. Default: the end of the run. Set it to be able to extend a run later."""
    cosine_from: Literal["warmup_end", "start"] = "warmup_end"
    """Where the cosine's phase starts to count."""
    gamma: Positive | None = None
    """`epoch_decay`: the factor applied after each epoch."""
    cooldown_steps: Count | None = None
    """`wsd`: length of the final decay."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for one, other in (("warmup_steps", "warmup_ratio"), ("min_lr", "min_lr_ratio")):
            if getattr(self, one) is not None and getattr(self, other) is not None:
                raise ValueError(f"give {one} or {other}, not both")
        for key, names in _READ_BY.items():
            given = getattr(self, key) is not None
            if given and self.name not in names:
                raise ValueError(f"{key} has no effect on the {self.name} schedule; remove it or set it to null")
            if not given and names == (self.name,):
                raise ValueError(f"the {self.name} schedule needs {key}")
        return self
