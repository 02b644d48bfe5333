"""Muon on sharded matrices. Each is orthogonalised whole by one rank, so its bits do not depend on the sharding."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from training.model.structure import blocks_of, trainable

# Keller Jordan's coefficients for the Newton-Schulz iteration, which torch.optim.Muon has too.
COEFFICIENTS, ITERATIONS, SMALLEST_NORM = (3.4445, -4.7750, 2.0315), 5, 1e-7
# Brings an update to the size of AdamW's, so that one learning rate serves both (Liu et al. 2025, "Moonlight").
ADAMW_RMS = 0.2
# Most CPUs multiply far more slowly in bf16.
ITERATION_DTYPE = {"cuda": torch.bfloat16, "cpu": torch.float32}


def matrix_names(model: nn.Module) -> set[str]:
    """The trained matrices of the blocks. The experts of a layer are a stack of them."""
    in_blocks = {
        id(parameter)
        for block in blocks_of(model)
        for module in block.modules()
        if not isinstance(module, nn.Embedding)
        for parameter in module.parameters(recurse=False)
    }
    return {
        name
        for name, parameter in trainable(model).items()
        if id(parameter) in in_blocks
        and not name.endswith("bias")
        and (parameter.ndim == 2 or (parameter.ndim == 3 and "experts" in name))
        and min(parameter.shape[-2:]) > 1
    }


def orthogonalise(matrix: Tensor) -> Tensor:
    """Brings the singular values near 1."""
    if matrix.ndim == 3:
        return torch.stack([orthogonalise(each.clone()) for each in matrix])  # a copy is aligned like any other matrix
    (a, b, c), is_tall = COEFFICIENTS, matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if is_tall else matrix
    wide = wide / wide.norm().clamp(min=SMALLEST_NORM)
    for _ in range(ITERATIONS):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return wide.T if is_tall else wide


class Muon(torch.optim.Optimizer):
    """The groups hold this rank's rows of each matrix, and `shapes` the whole shape of each. All ranks must step."""

    def __init__(
        self, groups: list[dict[str, Any]], shapes: dict[Tensor, torch.Size], momentum: float, ranks: Any
    ) -> None:
        super().__init__(groups, {})
        self._shapes, self._momentum, self._ranks = shapes, momentum, ranks

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        due = [(shard, group) for group in self.param_groups for shard in group["params"] if shard.grad is not None]
        due.sort(key=lambda item: self._shapes[item[0]].numel())  # so that the ranks take equally long
        for first in range(0, len(due), self._ranks.size()):
            at_once = due[first : first + self._ranks.size()]
            for (shard, group), update in zip(at_once, self._updates([shard for shard, _ in at_once]), strict=True):
                size = group["lr"] * ADAMW_RMS * math.sqrt(max(self._shapes[shard][-2:]))
                shard.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update.to(shard.dtype) * size)

    def _direction(self, shard: Tensor) -> Tensor:
        """Nesterov's momentum. Fused multiply-adds would round the end of a shard differently from its body."""
        assert shard.grad is not None
        if "momentum_buffer" not in self.state[shard]:
            self.state[shard]["momentum_buffer"] = torch.zeros_like(shard)
        fresh = shard.grad * (1 - self._momentum)
        average = self.state[shard]["momentum_buffer"].mul_(self._momentum).add_(fresh)
        return (average * self._momentum).add_(fresh).to(ITERATION_DTYPE[shard.device.type])

    def _updates(self, shards: list[Tensor]) -> Iterator[Tensor]:
        """Rank r gathers the r-th matrix, orthogonalises it, and hands each rank its rows back."""
        ranks, rank = self._ranks.size(), self._ranks.rank()
        directions = torch.cat([self._direction(shard).flatten() for shard in shards])
        sent = [shard.numel() for shard in shards] + [0] * (ranks - len(shards))
        shape = self._shapes[shards[rank]] if rank < len(shards) else torch.Size([0, 0])
        most_rows = -(-shape[0] // ranks)
        received = [max(0, min(most_rows, shape[0] - other * most_rows)) * shape[1:].numel() for other in range(ranks)]
        whole = self._exchange(directions, sent, received)
        if rank < len(shards):
            whole = orthogonalise(whole.view(shape)).flatten()
        updates = self._exchange(whole, received, sent).split(sent)
        return (update.view(shard.shape) for update, shard in zip(updates, shards, strict=False))

    def _exchange(self, values: Tensor, sent: list[int], received: list[int]) -> Tensor:
        if self._ranks.size() == 1:
            return values
        result = values.new_empty(sum(received))
        dist.all_to_all_single(result, values, received, sent, group=self._ranks)
        return result
