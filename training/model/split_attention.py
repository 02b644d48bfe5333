"""Attention over a sequence whose slices lie on several ranks.

An all-to-all gives each rank the whole sequence for some of the heads. Any kernel can then attend, and a second
all-to-all brings the result back into slices.
"""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Attention = Callable[..., tuple[Tensor, None]]


def splittable(attend: Attention) -> Attention:
    def attention(*arguments: Any, split_over: Any = None, **options: Any) -> tuple[Tensor, None]:
        if split_over is None:
            return attend(*arguments, **options)
        return _across_ranks(attend, split_over, *arguments[1:4], options), None

    return attention


@torch.compiler.disable
def _across_ranks(
    attend: Attention, group: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
) -> Tensor:
    """Takes (batch, heads, slice, width) and returns (batch, slice, heads, width)."""
    if (copies := group.size() // math.gcd(key.shape[1], group.size())) > 1:  # too few to give each rank its own
        key, value = (tensor.repeat_interleave(copies, dim=1) for tensor in (key, value))
    module = SimpleNamespace(is_causal=True, num_key_value_groups=query.shape[1] // key.shape[1])
    whole = (_Exchange.apply(tensor, group) for tensor in (query, key, value))
    return _Exchange.apply(attend(module, *whole, **options)[0], group)


class _Exchange(torch.autograd.Function):
    """Deals dimension 1 out to the ranks, and joins what they send along dimension 2."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _exchange(tensor, group, dealt=1, joined=2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _exchange(gradient, ctx.group, dealt=2, joined=1), None


def _exchange(tensor: Tensor, group: Any, *, dealt: int, joined: int) -> Tensor:
    sent = torch.stack(tensor.chunk(group.size(), dealt)).contiguous()
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    return torch.cat(received.unbind(), joined)
