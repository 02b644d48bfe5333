"""What a user's optimizer keeps beside its `state`: numbers and tensors in its groups or in its attributes."""

from typing import Any

import torch
from torch import Tensor

NUMBER_SUFFIX = ":number"  # marks a slot that the optimizer holds as a Python number


def number_as_tensor(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)


class LooseState:
    """A number is saved once it has changed. Until then it is a setting, which a run with `from` may replace."""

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
