"""The `audit` section."""

from typing import Literal

from training.settings.base import Count, Section

USUAL_STEPS = 100  # an audit costs a step, so this is 1% of the time


class Audit(Section):
    """Computing steps a second time on other devices, to find one that computes wrongly. It changes no bit."""

    every_steps: Count | Literal["auto"] | None = "auto"
    """Audit each multiple of this step, and the last. `auto`: 100 for an `exact` run on several GPUs. `null`: never."""

    def interval(self, gpus: int) -> int | None:
        if self.every_steps == "auto":
            return USUAL_STEPS if gpus > 1 else None
        return self.every_steps
