"""Settings of the learning-rate schedule."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from training.settings.base import Count, Natural, NonNegative, Positive, Section, Share

ALTERNATIVES = (("warmup_steps", "warmup_ratio"), ("min_lr", "min_lr_ratio"), ("cooldown_steps", "cooldown_ratio"))


class Schedule(Section):
    """How the learning rate moves: a linear warm-up to `optimizer.lr`, then the named shape."""

    name: Literal["cosine", "constant", "linear", "epoch_decay", "wsd"] = "cosine"
    """The shape after the warm-up. `wsd` stays at the peak and falls linearly over the last steps."""
    warmup_steps: Natural | None = None
    """Length of the warm-up. Default: none, unless a trained model is tuned at the default `optimizer.lr`."""
    warmup_ratio: Share | None = None
    """Length of the warm-up as a share of the run, instead of `warmup_steps`."""
    warmup_start_lr: NonNegative = 0
    """The learning rate of the first step of a warm-up."""
    min_lr: NonNegative | None = None
    """Where a `cosine`, `linear` or `wsd` decay ends. Default: 0."""
    min_lr_ratio: Share | None = None
    """Where the decay ends as a share of the peak, instead of `min_lr`."""
    decay_until_step: Count | None = None
    """When `cosine` or `linear` reaches `min_lr`. Default: the end of the run. Set it to extend a run later."""
    cosine_from: Literal["warmup_end", "start"] = "warmup_end"
    """Where the cosine's phase starts to count."""
    gamma: Positive | None = None
    """`epoch_decay`: the factor applied after each epoch."""
    cooldown_steps: Count | None = None
    """`wsd`: length of the final decay."""
    cooldown_ratio: Annotated[Share, Field(gt=0)] | None = None
    """`wsd`: length of the final decay as a share of the run, instead of `cooldown_steps`."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for one, other in ALTERNATIVES:
            if getattr(self, one) is not None and getattr(self, other) is not None:
                raise ValueError(f"give {one} or {other}, not both")
        cooldown = "cooldown_ratio" if self.cooldown_ratio else "cooldown_steps"
        for name, key in {"epoch_decay": "gamma", "wsd": cooldown}.items():
            if self.name == name and getattr(self, key) is None:
                raise ValueError(f"the {name} schedule needs {key}")
            # With a name given, another schedule's keys are let be, so that a sweep can vary the name.
            if "name" not in self.model_fields_set and getattr(self, key) is not None:
                raise ValueError(f"{key} has no effect on the cosine schedule; add `name: {name}`")
        return self
