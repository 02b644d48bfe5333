"""The exponential moving average of the weights, sharded like them."""

import torch
from torch import Tensor, nn

from training.engine.optim.sharded import local
from training.model.structure import AVERAGED, trainable


class Average:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self._weights, self._decay = trainable(model), decay
        # In bf16 each step's small contribution would be rounded away.
        self.tensors: dict[str, Tensor] = {
            AVERAGED + name: weight.detach().to(torch.float32, copy=True) for name, weight in self._weights.items()
        }

    def update(self, step: int) -> None:
        """As in Adam, early steps count for more, so that the initial weights do not linger in the average."""
        rate = (1 - self._decay) / (1 - self._decay ** max(step, 1))
        for name, weight in self._weights.items():
            # Not `lerp_`: its kernel rounds a tensor's tail unlike its body, so the bits would depend on the sharding.
            local(self.tensors[AVERAGED + name]).mul_(1 - rate).add_(local(weight).float() * rate)

    def copy_into_model(self) -> None:
        for name, weight in self._weights.items():
            local(weight).copy_(local(self.tensors[AVERAGED + name]))
