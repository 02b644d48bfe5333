"""The ways from a step's backward passes to its sharded gradients. `order.py` explains share, round and team."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from training.engine.optim.sharded import as_dtensor, local
from training.engine.reduction.order import Deal, SumTree, most_sums_held
from training.engine.reduction.ordered_sum import Level, Observer, OrderedSum
from training.engine.sharding import Sharding, groups_by_node
from training.settings.resolved import Backends, EngineSpec


class Reduction:
    """FSDP's own, whose order depends on the ranks."""

    def __init__(self, sharding: Sharding) -> None:
        self._sharding = sharding
        self.team = dist.get_world_size()
        """How many neighbouring ranks are to get consecutive micro-batches."""
        self.observer: Observer | None = None

    def show_to(self, observer: Observer | None) -> None:
        """Under `exact`, it sees each gradient that this rank computes, before that is added to any other."""
        self.observer = observer

    def begin_round(self, deal: Deal, turn: int) -> None:
        is_last = turn == deal.rounds - 1
        # Unsplit gradients add up in place, and are reduced once.
        self._sharding.begin_round(reduces=is_last or self._sharding.is_split, is_last=is_last)

    def end_round(self, deal: Deal, turn: int) -> None:
        pass

    def gradients_held(self, deal: Deal) -> float:
        """How many whole gradients a rank holds between two rounds, at most."""
        return (deal.rounds > 1) / self._sharding.group.size()


class _Ordered(Reduction):
    def __init__(self, sharding: Sharding, spec: EngineSpec, backends: Backends) -> None:
        super().__init__(sharding)
        ranks, slices = dist.get_world_size(), spec.train.context_parallel
        per_node = ranks if ranks % spec.devices_per_node else spec.devices_per_node
        groups = zip(groups_by_node(per_node, sharding.device), (1, per_node), strict=True)
        levels = [Level(group, width) for group, width in groups if group]
        self._sums = [OrderedSum(levels, sharding.replicas, sharding.compute_dtype) for _ in sharding.units]
        self._sum_group = backends.sum_group
        self._trees: dict[int, SumTree] = {}
        # The fewer ranks share a gradient, the more they can add before they send. Small groups leave nothing to add.
        fewest = 1 if sharding.keeps_gradients else sharding.group.size()
        teams = [team for team in (1, per_node) if team >= fewest and team % slices == 0]
        if teams and self._sum_group >= max(spec.train.batch_sizes) // backends.micro_batch_size * slices:
            self.team = teams[0]

    def show_to(self, observer: Observer | None) -> None:
        super().show_to(observer)
        for each in self._sums:
            each.observer = observer

    def gradients_held(self, deal: Deal) -> float:
        return most_sums_held(self._tree(deal), deal) / self.team

    def _tree(self, deal: Deal) -> SumTree:
        return self._trees.setdefault(deal.shares, SumTree(deal.shares, self._sum_group))


class OrderedShards(_Ordered):
    """Takes the place of FSDP's reduce-scatter, and so runs beside the backward pass."""

    def __init__(self, sharding: Sharding, spec: EngineSpec, backends: Backends) -> None:
        super().__init__(sharding, spec, backends)
        self._hooks = [_ReduceScatter(each) for each in self._sums]
        for unit, hook in zip(sharding.units, self._hooks, strict=True):
            unit.set_custom_reduce_scatter(hook)
        self._parameters = list(sharding.units[-1].parameters())

    def begin_round(self, deal: Deal, turn: int) -> None:
        super().begin_round(deal, turn)
        for hook in self._hooks:
            hook.round = (self._tree(deal), deal, turn)
        for parameter in self._parameters:
            parameter.grad = None  # only the last round's result is the sum, and FSDP would add it to the others


class _ReduceScatter:
    def __init__(self, ordered: OrderedSum) -> None:
        self._sum = ordered
        self.round: tuple[SumTree, Deal, int]

    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> None:
        if total := self._sum.add([input_tensor], *self.round):
            output_tensor.copy_(total[0])
        else:
            self._sum.release_buffers(room=output_tensor)


class OrderedWholes(_Ordered):
    """Where weights stay gathered, each rank adds its own shares first. FSDP never sees a gradient."""

    def __init__(self, sharding: Sharding, spec: EngineSpec, backends: Backends) -> None:
        super().__init__(sharding, spec, backends)
        homes: dict[nn.Parameter, tuple[int, nn.Module, str]] = {}
        for number, unit in enumerate(sharding.units):  # the root comes last, and gets what no block has
            for module in unit.modules():
                for name, parameter in module.named_parameters(recurse=False):
                    if parameter.requires_grad:
                        homes.setdefault(parameter, (number, module, name))
        self._homes = homes
        self._by_unit = [[each for each in homes if homes[each][0] == number] for number in range(len(self._sums))]
        self._used: set[nn.Parameter] = set()

    def begin_round(self, deal: Deal, turn: int) -> None:
        self._sharding.begin_round(reduces=False, is_last=False)
        if not turn:
            self._used.clear()

    def end_round(self, deal: Deal, turn: int) -> None:
        totals: dict[nn.Parameter, Tensor] = {}
        is_working = deal.share(dist.get_rank(), turn) is not None
        for ordered, parameters in zip(self._sums, self._by_unit, strict=True):
            gradients = [self._take_gradient(parameter, counts=is_working) for parameter in parameters]
            if gradients and (shards := ordered.add(gradients, self._tree(deal), deal, turn)):
                totals |= zip(parameters, shards, strict=True)
            ordered.release_buffers()
        if turn == deal.rounds - 1:
            self._sharding.release_weights()
            self._hand_over(totals)

    def _take_gradient(self, parameter: nn.Parameter, *, counts: bool) -> Tensor:
        _, module, name = self._homes[parameter]
        gathered = getattr(module, name)
        gradient, gathered.grad = gathered.grad, None
        if gradient is None:
            return local(parameter).new_zeros(parameter.shape, dtype=self._sharding.compute_dtype)
        if counts:
            self._used.add(parameter)
        return gradient

    @torch.no_grad()
    def _hand_over(self, totals: dict[Any, Tensor]) -> None:
        """A parameter that no share has used gets no gradient, so that it is not decayed."""
        used = torch.tensor([parameter in self._used for parameter in totals], dtype=torch.uint8)
        if dist.get_world_size() > 1:
            dist.all_reduce(used, dist.ReduceOp.MAX)  # on the host, so nobody waits for the device
        for (parameter, total), is_used in zip(totals.items(), used.tolist(), strict=True):
            if is_used:
                like = local(parameter)
                shard = total.flatten()[: like.numel()].view(like.shape).to(like.dtype)
                parameter.grad = as_dtensor(shard, parameter)


def build_reduction(sharding: Sharding, spec: EngineSpec, backends: Backends) -> Reduction:
    if not spec.exact:
        return Reduction(sharding)
    return (OrderedWholes if sharding.keeps_gradients else OrderedShards)(sharding, spec, backends)
