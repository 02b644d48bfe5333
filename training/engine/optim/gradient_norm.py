"""The L2 norm of sharded gradients. Both functions return a float64 scalar on the device, equal on all ranks."""

import torch
import torch.distributed as dist
from torch import Tensor

from training.engine.optim.sharded import local

# Temporaries of this size stay in a CPU's cache, and are small beside a GPU's memory.
PIECE_ELEMENTS = {"cpu": 2**16, "cuda": 2**25}


def plain_norm(gradients: list[Tensor], group: dist.ProcessGroup) -> Tensor:
    # In pieces, also because one long fp32 sum loses digits on a CPU.
    pieces = [piece for gradient in gradients for piece in _pieces(local(gradient))]
    total = torch.stack(torch._foreach_norm(pieces, 2, dtype=torch.float32)).double().square().sum()
    dist.all_reduce(total, group=group)
    return total.sqrt()


def order_free_norm(gradients: list[Tensor], group: dist.ProcessGroup) -> Tensor:
    """The same bits however the gradients are sharded: squares are added as integers, whose sum has no order."""
    shards = [local(gradient) for gradient in gradients]
    peaks = torch.stack([largest_magnitude(shard) for shard in shards])
    dist.all_reduce(peaks, dist.ReduceOp.MAX, group=group)

    # A power of two per tensor brings its values below 2^bits, where the sum of their squares cannot overflow.
    bits = torch.tensor([(62 - gradient.numel().bit_length()) // 2 for gradient in gradients])
    exponents = (bits.to(peaks.device, non_blocking=True) - torch.frexp(peaks).exponent).clamp(-126, 126)
    scales = ((exponents.int() + 127) << 23).view(torch.float32)
    sums = torch.stack([_integer_square_sum(shard, scale) for shard, scale in zip(shards, scales, strict=True)])
    dist.all_reduce(sums, group=group)

    norm = (sums.double() / scales.double().square()).sum().sqrt()
    return torch.where(peaks.isfinite().all(), norm, torch.inf)


def largest_magnitude(shard: Tensor) -> Tensor:
    """Infinite if there is a NaN, which a maximum over ranks might drop."""
    if not shard.numel():
        return shard.new_zeros((), dtype=torch.float32)
    low, high = torch.aminmax(shard)
    return torch.maximum(-low, high).float().nan_to_num(nan=torch.inf, posinf=torch.inf)


def _integer_square_sum(shard: Tensor, scale: Tensor) -> Tensor:
    return torch.stack([(piece.float() * scale).square_().round_().long().sum() for piece in _pieces(shard)]).sum()


def _pieces(shard: Tensor) -> tuple[Tensor, ...]:
    return shard.flatten().split(PIECE_ELEMENTS[shard.device.type])
