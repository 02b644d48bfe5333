"""FSDP's gathering of weights on CPUs."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class BroadcastAllGather:
    """Each rank broadcasts its shard in place. gloo's own all-gather goes through fresh buffers, six times slower."""

    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> None:
        shards = output_tensor.view(group.size(), -1)
        shards[group.rank()].copy_(input_tensor)  # free where FSDP has put it there already
        broadcasts: list[Any] = [
            dist.broadcast(shard, group=group, group_src=rank, async_op=True) for rank, shard in enumerate(shards)
        ]
        for broadcast in broadcasts:
            broadcast.wait()
