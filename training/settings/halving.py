"""The `halving` section."""

import math
from fractions import Fraction
from itertools import pairwise

from pydantic import Field, field_validator

from training.settings.base import Count, Section


class Halving(Section):
    """Stopping the worse runs of a sweep early. Runs that differ only in their seed are judged by their mean."""

    at_steps: list[Count] = Field(min_length=1, max_length=100)
    """The steps at which the runs are compared by their validation loss."""
    keep: float = Field(default=0.5, gt=0, lt=1)
    """The share that goes on each time, rounded up."""
    within: list[str] = Field(default=[])
    """Dotted keys, such as the model's width. A run is compared only with those that have the same values there."""

    @field_validator("at_steps")
    @classmethod
    def _rising(cls, steps: list[int]) -> list[int]:
        if any(earlier >= later for earlier, later in pairwise(steps)):
            raise ValueError("each step must be above the one before")
        return steps

    def places(self, contenders: int) -> int:
        """How many go on. In floating point, 0.28 of 25 would be rounded up to 8."""
        return math.ceil(Fraction(str(self.keep)) * contenders)
