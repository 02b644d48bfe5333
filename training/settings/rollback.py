"""The `rollback` section."""

from typing import Annotated

from pydantic import Field

from training.settings.base import Count, Natural, NonNegative, Positive, Section

FEWEST_EARLIER_LOSSES = 5  # fewer say too little about the usual loss


class Rollback(Section):
    """Going back and skipping batches after a spike of the loss, or a loss that is not finite."""

    max_times: Count = 3
    """After this many rollbacks the run goes on as it would without this section."""
    patience_steps: Count = 10
    """The loss has to be high in this many steps in a row. A shorter spike counts as recovered."""
    window_steps: Annotated[Count, Field(ge=FEWEST_EARLIER_LOSSES)] = 20
    """The usual loss and its noise are measured over this many steps before the spike."""
    min_rise: Positive = 0.2
    """A high loss lies more than this above the usual loss."""
    min_rise_over_noise: NonNegative = 3
    """It also lies more than this many times the noise above it. The noise is the usual change from step to step."""
    margin_steps: Natural = 10
    """This many batches before the spike, and as many after it was detected, are skipped with it."""

    @property
    def reach(self) -> int:
        """How many steps a rollback goes back."""
        return self.margin_steps + self.patience_steps
