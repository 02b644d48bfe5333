"""The `halving` section."""

from pydantic import Field

from training.settings.base import Count, Section


class Halving(Section):
    """Stopping the worse runs of a sweep early."""

    at_steps: list[Count] = Field(min_length=1)
    """The steps at which the runs are compared by their validation loss."""
    keep: float = Field(default=0.5, gt=0, lt=1)
    """The share that goes on each time."""
