"""Fills a sharded model with its initial weights. Rank 0 makes them on disk, and sends them one at a time."""

from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from training.engine.optim.sharded import local
from training.errors import UserError
from training.model.build import build_model
from training.model.on_disk import large_tensors_on_disk
from training.model.structure import all_weights
from training.settings.resolved import EngineSpec


@torch.no_grad()
def fill_initial_weights(
    model: nn.Module, spec: EngineSpec, precision: str, device: torch.device, scratch: Path | None
) -> None:
    targets = all_weights(model)
    if dist.get_rank():
        for target in targets.values():
            _broadcast_into(torch.empty(target.shape, dtype=target.dtype, device=device), target)
        return
    with large_tensors_on_disk(scratch):
        source = all_weights(build_model(spec, precision))
        if untied := source.keys() - targets.keys():
            raise UserError(
                f"model.pretrained: its config ties {min(untied)} to the embedding, but its weights differ. "
                "Set model.settings.tie_word_embeddings to false"
            )
        for name, target in targets.items():
            _broadcast_into(source.pop(name).detach().to(device, target.dtype).contiguous(), target)


def _broadcast_into(whole: Tensor, target: Tensor) -> None:
    dist.broadcast(whole, src=0)
    if isinstance(target, DTensor):  # only this rank's rows
        group = target.device_mesh.get_group("shard")
        rows = -(-len(whole) // group.size())
        whole = whole[group.rank() * rows :][:rows]
    local(target).copy_(whole)
