"""An optimizer over FSDP2's parameters, with a flat state that loads on any number of ranks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from training.engine.optim.choices import BUILT_IN, Groups, build_optimizer, slot_dtypes
from training.engine.optim.groups import Treatment, treatments
from training.engine.optim.muon import Muon, matrix_names
from training.errors import UserError
from training.model.structure import trainable
from training.settings.optimizer import Optimizer

StoredTensors = dict[str, tuple[torch.Size, torch.dtype]]
NUMBER_SUFFIX = ":number"  # marks a slot that the optimizer holds as a Python number


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, sharing the tensor's memory."""
    return tensor._local_tensor.detach() if isinstance(tensor, DTensor) else tensor.detach()


@torch.no_grad()
def as_dtensor(shard: Tensor, like: Any) -> DTensor:
    return DTensor.from_local(shard, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


class ShardedOptimizer:
    """Built-in optimizers update plain shards, which apex needs and which is faster. A user's gets the DTensors."""

    def __init__(
        self, model: nn.Module, settings: Optimizer, backend: str, rate_factors: dict[str, float], *, exact: bool
    ) -> None:
        self.settings = settings
        self.on_shards = settings.name in BUILT_IN
        self.parameters = trainable(model)
        self.weights = {name: local(p) if self.on_shards else p for name, p in self.parameters.items()}
        treated = {
            name: each.faster_by(rate_factors.get(name, 1)) for name, each in treatments(model, settings).items()
        }
        matrices = matrix_names(model) if settings.name == "muon" else set()
        self._owners: dict[str, torch.optim.Optimizer] = {}
        if others := [name for name in self.weights if name not in matrices]:
            optimizer = build_optimizer(self._groups(others, treated), settings, backend, exact)
            self._owners |= dict.fromkeys(others, optimizer)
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
                    is_shard = self.on_shards and value.ndim
                    flat[f"{name}/{slot}"] = as_dtensor(value, self.parameters[name]) if is_shard else value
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
            return as_dtensor(torch.empty_like(local(parameter), dtype=dtype), parameter)
        # Only fused kernels want their step count on the device; for the others, reading it there would be a wait.
        on_host = not shape and not self._owners[name].defaults.get("fused")
        return torch.empty(shape, dtype=dtype, device="cpu" if on_host else parameter.device)


def number_as_tensor(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)


class LooseState:
    """What a user's optimizer keeps beside its `state`: numbers and tensors in its groups or in its attributes.

    A number is saved once it has changed. Until then it is a setting, which a run with `from` may replace.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._holders: dict[str, dict[str, Any]] = {":attributes": vars(optimizer)}
        self._holders |= {f":group-{number}": group for number, group in enumerate(optimizer.param_groups)}
        self._initial = {name: dict(holder) for name, holder in self._holders.items()}

    def state(self) -> dict[str, Tensor]:
        flat = {}
        for name, holder in self._holders.items():
            for slot, value in holder.items():
                if type(value) is Tensor:
                    flat[f"{name}/{slot}"] = value
                elif isinstance(value, int | float) and slot != "lr" and value != self._initial[name].get(slot):
                    flat[f"{name}/{slot}{NUMBER_SUFFIX}"] = number_as_tensor(value)
        return flat

    def holds(self, key: str) -> bool:
        return key.rpartition("/")[0] in self._holders

    def load(self, flat: dict[str, Tensor]) -> None:
        for key, value in flat.items():
            name, _, slot = key.rpartition("/")
            self._holders[name][slot.removesuffix(NUMBER_SUFFIX)] = value.item() if NUMBER_SUFFIX in slot else value
