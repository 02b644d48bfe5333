"""Before a job trains, it computes a micro-batch twice. Whatever differs then would differ after a resume too."""

import zlib

import torch
from torch import Tensor

from training.data.batches.samples import MicroBatch
from training.engine.between_ranks import from_all_ranks
from training.engine.engine import Engine
from training.engine.optim.sharded import local


def why_not_repeatable(engine: Engine, batch: MicroBatch) -> str | None:
    """Leaves the engine as it was. All ranks must call, and get the same answer."""
    model = engine.module
    saved = model.state_dict().keys()
    before = {name: buffer.clone() for name, buffer in model.named_buffers() if name in saved}
    gradients, buffers = [], []
    for _ in range(2):
        gradients.append(_checksums(engine.gradients_of(batch)))
        buffers.append(_checksums(dict(model.named_buffers())))
        for name, value in before.items():
            model.get_buffer(name).copy_(value)
    problem = None
    if name := _first_difference(*buffers):
        problem = f"each pass changes the model's buffer {name}, which no checkpoint holds"
    elif name := _first_difference(*gradients):
        problem = f"the same micro-batch, computed twice, gave two gradients for {name}"
    elif engine.spec.exact and (name := _first_difference(_checksums(before), buffers[0])):
        problem = f"a pass changes the model's buffer {name}, which so depends on the number of ranks"
    return next(filter(None, from_all_ranks(problem)), None)


def _checksums(tensors: dict[str, Tensor]) -> dict[str, int]:
    shards = {name: local(tensor).flatten() for name, tensor in tensors.items()}
    return {
        name: zlib.crc32(shard.cpu().view(torch.uint8).numpy().data) for name, shard in shards.items() if len(shard)
    }


def _first_difference(one: dict[str, int], other: dict[str, int]) -> str | None:
    """From the output backwards, since a difference spreads that way."""
    return next((name for name in reversed(one) if one[name] != other.get(name)), None)
