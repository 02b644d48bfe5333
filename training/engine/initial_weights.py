"""Fills a sharded model with its initial weights. Only rank 0 ever holds them all."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from training.engine.spec import EngineSpec
from training.errors import UserError
from training.model.build import build_model
from training.model.structure import all_weights
from training.optim.sharded import local


@torch.no_grad()
def fill_initial_weights(model: nn.Module, spec: EngineSpec, precision: str, device: torch.device) -> None:
    targets = all_weights(model)
    source = all_weights(build_model(spec, precision)) if dist.get_rank() == 0 else None
    if source is not None and (untied := source.keys() - targets.keys()):
        raise UserError(
            f"model.pretrained: its config ties {min(untied)} to the embedding, but its weights differ. "
            "Set model.settings.tie_word_embeddings to false"
        )
    for name, target in targets.items():
        whole = torch.empty(target.shape, dtype=target.dtype, device=device)
        if source is not None:
            whole.copy_(source.pop(name))
        dist.broadcast(whole, src=0)
        local(target).copy_(_own_rows(whole, target) if isinstance(target, DTensor) else whole)


def _own_rows(whole: Tensor, like: DTensor) -> Tensor:
    group = like.device_mesh.get_group("shard")
    rows = -(-len(whole) // group.size())
    return whole[group.rank() * rows :][:rows]
