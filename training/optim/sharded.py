"""An optimizer over FSDP2's parameters, with a flat state that loads on any number of ranks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from training.errors import UserError
from training.model.structure import trainable
from training.optim.choices import BUILT_IN, Groups, build_optimizer, slot_dtypes
from training.optim.groups import Treatment, treatments
from training.optim.loose_state import NUMBER_SUFFIX, LooseState, number_as_tensor
from training.optim.muon import Muon, matrix_names
from training.settings.optimizer import Optimizer

StoredTensors = dict[str, tuple[torch.Size, torch.dtype]]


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
        treated = treatments(model, settings)
        matrices = matrix_names(model) if settings.name == "muon" else set()
        self._owners: dict[str, torch.optim.Optimizer] = {}
        if others := [name for name in self.weights if name not in matrices]:
            self._owners |= dict.fromkeys(
                others, build_optimizer(self._groups(others, treated), settings, backend, exact)
            )
        if names := [name for name in self.weights if name in matrices]:
            shapes = {self.weights[name]: self.parameters[name].shape for name in names}
            first: Any = self.parameters[names[0]]
            muon = Muon(self._groups(names, treated), shapes, settings.momentum, first.device_mesh.get_group("shard"))
            self._owners |= dict.fromkeys(names, muon)
        self._optimizers = list(dict.fromkeys(self._owners.values()))
        self._loose = None if self.on_shards else LooseState(self._optimizers[0])

    def _groups(self, names: list[str], treated: dict[str, Treatment]) -> Groups:
        return [
            {
                "params": [self.weights[name] for name in names if treated[name] == treatment],
                "weight_decay": treatment.weight_decay,
                "lr_scale": treatment.lr_scale,
            }
            for treatment in sorted({treated[name] for name in names})
        ]

    def gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]

    def scale_gradients(self, factor: float) -> None:
        torch._foreach_mul_([local(gradient) for gradient in self.gradients()], factor)

    def step(self, lr: float) -> None:
        if self.on_shards:
            for name, parameter in self.parameters.items():
                self.weights[name].grad = None if parameter.grad is None else local(parameter.grad)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * group.get("lr_scale", 1)
            optimizer.step()

    def zero_grad(self) -> None:
        for name, parameter in self.parameters.items():
            parameter.grad = self.weights[name].grad = None

    def state(self) -> dict[str, Tensor]:
        flat = self._loose.state() if self._loose else {}
        for name, weight in self.weights.items():
            for slot, value in self._owners[name].state.get(weight, {}).items():
                if isinstance(value, int | float):
                    flat[f"{name}/{slot}{NUMBER_SUFFIX}"] = number_as_tensor(value)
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
        device = next(iter(self.weights.values())).device
        loose = {
            key: torch.empty(shape, dtype=dtype, device=device)
            for key, (shape, dtype) in stored.items()
            if self._loose and self._loose.holds(key)
        }
        read(flat | loose)
        if self._loose:
            self._loose.load(loose)
        for key, value in flat.items():
            state, slot = self._owners[names[key]].state[self.weights[names[key]]], key.rpartition("/")[2]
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
        on_host = not shape and not self._owners[name].defaults.get("fused")
        return torch.empty(shape, dtype=dtype, device="cpu" if on_host else parameter.device)

    def _spread(self, shard: Tensor, name: str) -> DTensor:
        like: Any = self.parameters[name]
        with torch.no_grad():
            return DTensor.from_local(shard, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
