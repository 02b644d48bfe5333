"""A short digest of the weights after each step: computed on the device, and the same for any number of ranks.

The bits of each row are added up as integers. Each such sum is multiplied by an odd number that belongs to its place,
and the products are added modulo 2**64. One flipped bit changes one sum, and an odd multiple of that is never zero.
"""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from training.engine.optim.sharded import local
from training.model.build import derive_seed

INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_integers(tensor: Tensor) -> Tensor:
    return tensor.view(INTEGER_OF_SIZE[tensor.itemsize])


class Digest:
    """On its way from the device to the host. Only asking for its text may wait."""

    def __init__(self, total: Tensor) -> None:
        self._total, self._arrival = total.to("cpu", non_blocking=True), None
        if total.is_cuda:
            self._arrival = torch.cuda.Event()
            self._arrival.record()

    @property
    def has_arrived(self) -> bool:
        return self._arrival is None or self._arrival.query()

    def __str__(self) -> str:
        if self._arrival:
            self._arrival.synchronize()
        return f"{int(self._total) % 2**64:016x}"


class WeightsDigest:
    """Of a sharded model's parameters, the frozen ones included. All ranks make the same calls."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        parameters: dict[str, Any] = dict(model.named_parameters())
        mesh = next(each.device_mesh for each in parameters.values() if isinstance(each, DTensor))
        self._group = group = mesh.get_group("shard")
        self._rows: list[Tensor] = []
        factors = [np.zeros(0, np.int64)]
        for name, parameter in parameters.items():
            shard, is_sharded = local(parameter), isinstance(parameter, DTensor)
            if shard.numel() and (is_sharded or group.rank() == 0):
                first_row = group.rank() * -(-len(parameter) // group.size())
                self._rows.append(as_integers(shard).view(len(shard), -1))
                factors.append(_odd_factors(name, first_row, len(shard)))
        self._factors = torch.from_numpy(np.concatenate(factors)).to(device)

    def take(self) -> Digest:
        sums = [rows.sum(dim=1, dtype=rows.dtype) for rows in self._rows]  # a wider dtype would copy the weights
        total = (torch.cat([self._factors[:0], *sums]) * self._factors).sum()
        dist.all_reduce(total, group=self._group)
        return Digest(total)


def _odd_factors(name: str, first_row: int, rows: int) -> np.ndarray:
    """Philox can begin anywhere in its stream, and its numbers are the same in every release of NumPy."""
    blocks, skipped = divmod(first_row, 4)  # a block has four numbers
    stream = np.random.Philox(key=derive_seed(name), counter=blocks)
    return stream.random_raw(skipped + rows)[skipped:].view(np.int64) | 1
