"""The gradient reduction that gives the same bits on any number of ranks."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class OrderedReduceScatter:
    """Replaces one FSDP unit's reduce-scatter: adds micro-batch gradients one by one, in the order one rank would.

    In a round, rank r holds the gradient of the round's r-th micro-batch. An all-to-all brings each rank its shard of
    all of them, and it adds these onto the sum of the earlier rounds.
    """

    def __init__(self, gradient_dtype: torch.dtype) -> None:
        # FSDP has widened the gradients to fp32. Sending them as they were computed loses nothing.
        self.gradient_dtype = gradient_dtype
        self.total: Tensor | None = None
        self.working_ranks = 0

    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> None:
        sent = input_tensor.to(self.gradient_dtype)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        first, *others = received.view(group.size(), -1)[: self.working_ranks]
        if self.total is None:
            output_tensor.copy_(first)
        else:
            torch.add(self.total, first, out=output_tensor)
        for part in others:
            output_tensor += part
        self.total = output_tensor
