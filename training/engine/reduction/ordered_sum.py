"""Adds up gradients along the tree of `order.py`: first on each rank, then within each node, then across the nodes.

At each level every rank takes over one slice of its peers' sums, and adds these. So a node sends the others a single
sum, as plain FSDP does, and not the gradient of each of its micro-batches.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.distributed as dist
from torch import Tensor

from training.engine.reduction.order import Deal, SumTree

Sums = dict[range, list[Tensor]]
"""By branch, in order: the sum for each parameter, or one flat tensor for all."""
Observer = Callable[[list[Tensor]], None]


@dataclass(frozen=True)
class Level:
    """Ranks that exchange their sums. Each speaks for `width` neighbouring ranks: itself, or its whole node."""

    group: dist.ProcessGroup
    width: int


class OrderedSum:
    """Of one FSDP unit's gradients. `replicas` are the ranks that hold the same shard as this one."""

    def __init__(self, levels: list[Level], replicas: dist.ProcessGroup | None, compute_dtype: torch.dtype) -> None:
        self._levels, self._replicas, self._compute_dtype = levels, replicas, compute_dtype
        self._copies = replicas.size() if replicas else 1
        self._held: list[Sums] = [{} for _ in range(len(levels) + 1)]
        self.observer: Observer | None = None

    def add(self, gradients: list[Tensor], tree: SumTree, deal: Deal, turn: int) -> list[Tensor] | None:
        """Takes this round's whole gradients, and may overwrite them. The last round gives this rank's shards."""
        if self.observer:
            self.observer(gradients)
        is_last, shards = turn == deal.rounds - 1, deal.ranks // self._copies
        if (share := deal.share(dist.get_rank(), turn)) is not None:
            _push(self._held[0], range(share, share + 1), gradients, tree)
        sizes = [-(-len(gradient) // shards) * gradient.shape[1:].numel() for gradient in gradients]
        length = -(-sum(sizes) // self._copies) * deal.ranks
        for number, level in enumerate(self._levels):
            if level.width >= deal.team and not is_last:
                break  # its next shares follow on these, so they can be added before anything is sent
            held, self._held[number] = self._held[number], {}
            peers = level.group.size()
            sums = [each[0].view(peers, -1) if number else self._by_receiver(each, shards) for each in held.values()]
            length //= peers
            branches = _branches_of_peers(tree, deal, turn, dist.get_rank(), level.width, peers)
            for branch, part in self._exchange(sums, branches, level.group, length, gradients[0].device):
                _push(self._held[number + 1], branch, [part], tree)
        if not is_last:
            return None
        total = self._held[-1].pop(range(tree.shares))
        if not self._levels:
            return total
        return list(self._from_replicas(total[0].float())[: sum(sizes)].split(sizes))

    def release_buffers(self, room: Tensor | None = None) -> None:
        """A sum that waits for a later round would keep all that was received with it. One may move into `room`."""
        for held in self._held[1:]:
            for branch, [tensor] in reversed(held.items()):
                if tensor.untyped_storage().nbytes() > tensor.nbytes:
                    fits = room is not None and room.shape == tensor.shape
                    held[branch] = [room.copy_(tensor) if room is not None and fits else tensor.clone()]
                    room = None if fits else room

    def _by_receiver(self, gradients: list[Tensor], shards: int) -> Tensor:
        """Each rank's slice is a part of its own shard. The first dimensions are the peers of each level."""
        rows = [_in_equal_parts(gradient, shards).view(shards, -1) for gradient in gradients]
        flat = torch.cat(rows, dim=1) if len(rows) > 1 else rows[0]
        if surplus := -flat.shape[1] % self._copies:
            flat = torch.nn.functional.pad(flat, (0, surplus))
        by_rank = flat.view(shards, self._copies, -1).transpose(0, 1)
        peers = self._levels[0].group.size()
        return by_rank.reshape(shards * self._copies // peers, peers, -1).transpose(0, 1)

    def _exchange(
        self,
        sums: list[Tensor],
        branches: list[list[range]],
        group: dist.ProcessGroup,
        length: int,
        device: torch.device,
    ) -> list[tuple[range, Tensor]]:
        """Returns this rank's slice of each of its peers' sums."""
        in_order = [branch for of_peer in branches for branch in of_peer]
        # A single share loses nothing by travelling in the dtype that it was computed in.
        dtype = self._compute_dtype if all(len(branch) == 1 for branch in in_order) else torch.float32
        if len(sums) == 1 and sums[0].dtype == dtype and sums[0].is_contiguous():
            sent = sums[0]
        else:
            sent = torch.empty(group.size(), len(sums), length, dtype=dtype, device=device)
            for place, each in enumerate(sums):
                sent[:, place].view(each.shape).copy_(each)
        received = torch.empty(len(in_order), length, dtype=dtype, device=device)
        counts = [len(of_peer) for of_peer in branches]
        dist.all_to_all_single(received, sent.view(-1, length), counts, [len(sums)] * group.size(), group=group)
        return list(zip(in_order, received.unbind(), strict=True))

    def _from_replicas(self, own: Tensor) -> Tensor:
        if not self._replicas:
            return own
        whole = own.new_empty(self._copies * len(own))
        dist.all_gather_into_tensor(whole, own, group=self._replicas)
        return whole


def _push(held: Sums, branch: range, tensors: list[Tensor], tree: SumTree) -> None:
    """Does every addition of the tree that this branch makes possible."""
    while held and (joined := range(next(reversed(held)).start, branch.stop)) in tree.branches:
        tensors = [left.float().add_(right) for left, right in zip(held.popitem()[1], tensors, strict=True)]
        branch = joined
    held[branch] = tensors


@lru_cache(maxsize=4096)
def _branches_of_peers(tree: SumTree, deal: Deal, turn: int, rank: int, width: int, peers: int) -> list[list[range]]:
    first = rank - rank % (width * peers)
    blocks = [range(start, start + width) for start in range(first, first + width * peers, width)]
    return [tree.cover(deal.of_round(block, turn) if width < deal.team else deal.of_step(block)) for block in blocks]


def _in_equal_parts(tensor: Tensor, parts: int) -> Tensor:
    """With rows of zeros at the end, as FSDP pads a parameter."""
    missing = -len(tensor) % parts
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])]) if missing else tensor.contiguous()
