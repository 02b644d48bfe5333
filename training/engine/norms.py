"""Per-parameter statistics for the norm monitor."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from training.engine.optim.gradient_norm import largest_magnitude
from training.engine.optim.sharded import local


def measure_norms(model: nn.Module, group: dist.ProcessGroup) -> list[dict[str, Any]]:
    """A row for each weight and each gradient, of absolute values. A replicated, quantized base is left out."""
    tensors = [
        (name, kind, tensor)
        for name, parameter in model.named_parameters()
        for kind, tensor in (("weight", parameter), ("gradient", parameter.grad))
        if isinstance(tensor, DTensor)
    ]
    peaks = torch.stack([largest_magnitude(local(tensor)) for _, _, tensor in tensors])
    sums = torch.stack([_sums(local(tensor)) for _, _, tensor in tensors])
    dist.all_reduce(peaks, dist.ReduceOp.MAX, group=group)
    dist.all_reduce(sums, group=group)
    return [
        {"parameter": name, "tensor": kind, "max": peak, "mean": l1 / tensor.numel(), "l1": l1, "l2": math.sqrt(square)}
        for (name, kind, tensor), peak, (l1, square) in zip(tensors, peaks.tolist(), sums.tolist(), strict=True)
    ]


def _sums(shard: Tensor) -> Tensor:
    values = shard.float()
    return torch.stack([values.abs().sum(), values.square().sum()]).double()
