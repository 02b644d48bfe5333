"""Dynamic loss scaling for fp16, with the rules of torch's GradScaler."""

import torch
from torch import Tensor

INITIAL_SCALE = 2.0**16
GROWTH_INTERVAL = 2000


class LossScaler:
    """Its state is on the host: the engine learns there whether a step overflowed."""

    def __init__(self) -> None:
        self._scale = torch.tensor(INITIAL_SCALE, dtype=torch.float64)
        self._good_steps = torch.tensor(0)

    @property
    def scale(self) -> float:
        return self._scale.item()

    @property
    def is_exhausted(self) -> bool:
        """Gradients that overflow even unscaled are a divergence."""
        return self.scale < 1

    def update(self, *, overflowed: bool) -> None:
        self._good_steps += 1
        if overflowed or self._good_steps == GROWTH_INTERVAL:
            self._scale *= 0.5 if overflowed else 2.0
            self._good_steps.zero_()

    def state(self) -> dict[str, Tensor]:
        return {"loss_scaler/scale": self._scale, "loss_scaler/good_steps": self._good_steps}
