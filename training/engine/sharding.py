"""Applies FSDP2 to a model, and tells it what to communicate in each round of gradient accumulation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from training.errors import UserError
from training.model.build import materialize
from training.model.structure import independent_blocks
from training.settings.resolved import EngineSpec

# Not zero, so that the trial of the head notices any parameter that acts on the logits.
PLACEHOLDER_WEIGHT = 0.01
# Up to this many parameters, each rank holds whole weights and gradients through a step. They take little room beside
# a machine's memory, and CPUs wait for every exchange.
SMALL_ON_CPU = 50_000_000


def ranks_per_replica(spec: EngineSpec, ranks: int) -> int:
    if spec.train.sharding == "hybrid":
        if ranks % spec.devices_per_node:
            raise UserError(
                f"train.sharding: hybrid needs whole nodes, but {ranks} ranks are no multiple of "
                f"resources.devices_per_node ({spec.devices_per_node})"
            )
        return spec.devices_per_node
    return 1 if spec.train.sharding == "none" else ranks


class Sharding:
    """Each block is one FSDP unit. The root holds the rest, which keeps tied embeddings together."""

    def __init__(self, root: nn.Module, spec: EngineSpec, compute_dtype: torch.dtype, device: torch.device) -> None:
        self.compute_dtype, self.device = compute_dtype, device
        mesh = _build_mesh(spec, device)
        self.group = mesh.get_group("shard")
        self.replicas = mesh.get_group("replica") if mesh.ndim > 1 else None
        self.is_split = self.group.size() > 1
        is_small = device.type == "cpu" and sum(p.numel() for p in root.parameters()) <= SMALL_ON_CPU
        self.keeps_weights = spec.train.sharding == "grad_op" or is_small or not self.is_split
        self.keeps_gradients = spec.exact and (is_small or not self.is_split)
        """Whether whole gradients are left where the backward pass puts them."""
        if spec.exact and self.replicas:
            mesh = mesh["shard"]  # or FSDP would add the replicas' gradients, in an order of its own
        self.units: list[Any] = [*independent_blocks(root), root]
        # The backward pass starts with the root and the last block, so they need not be gathered twice.
        self._resharded = [] if self.keeps_weights else self.units[:-2]
        reduce_dtype = None if self.keeps_gradients else torch.float32
        policy = MixedPrecisionPolicy(compute_dtype, reduce_dtype=reduce_dtype, cast_forward_inputs=False)
        replicated = {p for p in root.parameters() if not p.requires_grad} if spec.model.quantization else None

        def placeholder(_: str, like: nn.Parameter) -> Tensor:
            return torch.full(like.shape, PLACEHOLDER_WEIGHT, device=device).to(like.dtype)

        for unit in self.units:
            materialize(unit, placeholder)
            reshard = unit in self._resharded
            fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard, ignored_params=replicated)
            if mesh.size() > 1:  # the loss is already divided by the tokens of the whole global batch
                unit.set_gradient_divide_factor(1.0)
                unit.set_force_sum_reduction_for_comms(True)
            if device.type == "cpu":
                unit.set_custom_all_gather(BroadcastAllGather())

    def begin_round(self, *, reduces: bool, is_last: bool) -> None:
        for unit in self.units:
            unit.set_requires_gradient_sync(reduces, recurse=False)
            unit.set_requires_all_reduce(is_last, recurse=False)
            stays_gathered = self.keeps_weights or unit is self.units[-1]
            unit.set_reshard_after_backward(is_last or not stays_gathered, recurse=False)

    @contextmanager
    def whole_weights(self) -> Iterator[None]:
        """Gathers them once. Meanwhile each rank can call the model as often as it likes."""
        for unit in self._resharded:
            unit.set_reshard_after_forward(False, recurse=False)
        for unit in self.units:
            unit.unshard()
        yield
        for unit in self._resharded:
            unit.set_reshard_after_forward(True, recurse=False)

    def release_weights(self) -> None:
        """Where no backward pass has done it."""
        for unit in self.units:
            unit.reshard()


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


def groups_by_node(per_node: int, device: torch.device) -> tuple[Any, Any]:
    """The ranks of this node, and those with this rank's place on each node. None for a rank that is alone."""
    nodes = dist.get_world_size() // per_node
    if nodes == 1 or per_node == 1:
        return dist.group.WORLD if per_node > 1 else None, dist.group.WORLD if nodes > 1 else None
    mesh = init_device_mesh(device.type, (nodes, per_node))
    return mesh.get_group(1), mesh.get_group(0)


def _build_mesh(spec: EngineSpec, device: torch.device) -> DeviceMesh:
    ranks = dist.get_world_size()
    shards = ranks_per_replica(spec, ranks)
    if shards == ranks:
        return init_device_mesh(device.type, (ranks,), mesh_dim_names=("shard",))
    return init_device_mesh(device.type, (ranks // shards, shards), mesh_dim_names=("replica", "shard"))
