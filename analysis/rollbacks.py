"""A run's rollbacks, as a reader wants to know them."""

import shlex
from typing import NamedTuple

import numpy as np

from analysis.results import Run

USUAL_STEPS, LEAST_RISE = 20, 0.2  # where the settings do not say


class Rollback(NamedTuple):
    began_at: int
    detected_at: int
    back_to: int
    skipped: str
    command: str
    """Shows the documents that were trained on then."""

    def in_words(self, run: Run) -> str:
        return (
            f"The loss of {run.name} began to rise at step {self.began_at:,}, which was detected at step "
            f"{self.detected_at:,}. It went back to step {self.back_to:,} and skipped {self.skipped}. "
            f"`{self.command}`, with this experiment's `--configfile`, shows the documents."
        )


def rollbacks_of(run: Run) -> list[Rollback]:
    found = []
    for number, note in enumerate(run.rollbacks, 1):
        skipped = " and ".join(f"{first:,} to {last:,}" for first, last in note["skip_steps"])
        command = f"samerun inspect {shlex.quote(run.manifest['run'])} --rollback {number}"
        began = _beginning(run, number, note["back_to"], note["detected_at"])
        found.append(Rollback(began, note["detected_at"], note["back_to"], f"batches {skipped}", command))
    return found


def _beginning(run: Run, number: int, back_to: int, detected_at: int) -> int:
    """The first of the high losses that the abandoned steps end with."""
    losses = run.abandoned[number].loss if number in run.abandoned else run.curves["loss"].iloc[:0]
    before = run.means["loss"].loc[:back_to].tail(run.setting("rollback.window_steps") or USUAL_STEPS)
    usual = np.fmin(before.median(), losses.head(max(len(losses) // 2, 1)).median())
    calm = losses.index[losses <= usual + (run.setting("rollback.min_rise") or LEAST_RISE)]
    return min(int(max(calm, default=back_to if len(losses) else detected_at)) + 1, detected_at)
