"""An optimizer over FSDP2's parameters, with a flat state that loads on any number of ranks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from training.errors import UserError
from training.model.structure import trainable
from training.optim.choices import BUILT_IN, build_optimizer, slot_dtypes
from training.optim.decay import undecayed_names
from training.settings.optimizer import Optimizer

StoredTensors = dict[str, tuple[torch.Size, torch.dtype]]
NUMBER_SUFFIX = ":number"  # marks a slot that the optimizer holds as a Python number


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, sharing the tensor's memory."""
    return tensor._local_tensor.detach() if isinstance(tensor, DTensor) else tensor.detach()


class ShardedOptimizer:
    """Built-in optimizers update plain shards, which apex needs and which is faster. A user's gets the DTensors."""

    def __init__(self, model: nn.Module, settings: Optimizer, backend: str, *, exact: bool) -> None:
        self.settings = settings
        self.on_shards = settings.name in BUILT_IN
        self.parameters = trainable(model)
        self.weights = {name: local(p) if self.on_shards else p for name, p in self.parameters.items()}
        spared = undecayed_names(model, settings.no_decay)
        groups: list[dict[str, Any]] = [
            {"params": [w for name, w in self.weights.items() if (name in spared) == is_spared], "weight_decay": decay}
            for is_spared, decay in ((False, settings.weight_decay), (True, 0.0))
        ]
        self.inner = build_optimizer([group for group in groups if group["params"]], settings, backend, exact)

    def gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]

    def scale_gradients(self, factor: float) -> None:
        torch._foreach_mul_([local(gradient) for gradient in self.gradients()], factor)

    def step(self, lr: float) -> None:
        for group in self.inner.param_groups:
            group["lr"] = lr
        if self.on_shards:
            for name, parameter in self.parameters.items():
                self.weights[name].grad = None if parameter.grad is None else local(parameter.grad)
        self.inner.step()

    def zero_grad(self) -> None:
        for name, parameter in self.parameters.items():
            parameter.grad = self.weights[name].grad = None

    def state(self) -> dict[str, Tensor]:
        flat = {}
        for name, weight in self.weights.items():
            for slot, value in self.inner.state.get(weight, {}).items():
                if isinstance(value, int | float):
                    dtype = torch.float64 if isinstance(value, float) else None
                    flat[f"{name}/{slot}{NUMBER_SUFFIX}"] = torch.tensor(value, dtype=dtype)
                elif not isinstance(value, Tensor) or (isinstance(value, DTensor) and value.shape != weight.shape):
                    raise UserError(
                        f"optimizer.name: the state `{slot}` cannot be saved. Keep numbers, plain tensors that are "
                        "equal on all ranks, or tensors made with `zeros_like(parameter)`"
                    )
                else:
                    flat[f"{name}/{slot}"] = self._spread(value, name) if self.on_shards and value.ndim else value
        return flat

    def load(self, stored: StoredTensors, read: Callable[[dict[str, Tensor]], None]) -> None:
        """Takes over the stored state of the parameters that are trained now."""
        names = {key: key.rpartition("/")[0] for key in stored}
        flat = {key: self._allocate(key, *stored[key]) for key in stored if names[key] in self.weights}
        read(flat)
        for key, value in flat.items():
            state, slot = self.inner.state[self.weights[names[key]]], key.rpartition("/")[2]
            if slot.endswith(NUMBER_SUFFIX):
                state[slot.removesuffix(NUMBER_SUFFIX)] = value.item()
            else:
                state[slot] = local(value) if self.on_shards else value

    def _allocate(self, key: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        name, _, slot = key.rpartition("/")
        parameter = self.parameters[name]
        if shape == parameter.shape:
            if self.on_shards:
                dtype = slot_dtypes(self.settings, parameter).get(slot, dtype)
            return self._spread(torch.empty_like(local(parameter), dtype=dtype), name)
        # Only fused kernels want their step count on the device; for the others, reading it there would be a wait.
        on_host = not shape and not self.inner.defaults.get("fused")
        return torch.empty(shape, dtype=dtype, device="cpu" if on_host else parameter.device)

    def _spread(self, shard: Tensor, name: str) -> DTensor:
        like: Any = self.parameters[name]
        with torch.no_grad():
            return DTensor.from_local(shard, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
