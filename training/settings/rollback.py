"""The `rollback` section."""

from training.settings.base import Count, Section


class Rollback(Section):
    """Going back and skipping batches after a spike of the loss."""

    max_times: Count = 3
    """The run stops at the next spike after this many rollbacks."""
