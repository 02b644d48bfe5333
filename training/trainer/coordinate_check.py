"""How large a model's activations get in its first steps, by width. Under muP they do not grow with it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from training.engine.loop.feed import Feed
from training.engine.optim.sharded import ShardedOptimizer
from training.model.build import build_model
from training.model.config import build_config
from training.model.mup import has_fixed_head_size, rate_factors
from training.model.structure import blocks_of
from training.settings.mup import HEAD_KEYS, WIDTH_KEYS
from training.settings.resolved import EngineSpec
from training.store.run.spec import RunSpec

GROWTHS, STEPS = (1, 2, 4, 8), 4
# So that it takes seconds on a CPU, however deep the model and however large its batch.
BLOCKS, ROWS, TOKENS = 2, 4, 128


class Size(NamedTuple):
    with_mup: bool
    width: int
    updates: int
    activation: str
    rms: float


def activation_sizes(spec: RunSpec) -> list[Size]:
    """On the run's first batches, at its peak learning rate."""
    feed = Feed(spec, lambda _: [(0, ROWS)])
    batches = [torch.from_numpy(feed.read(step).micro_batches[0].input_ids[:, :TOKENS]) for step in range(1, STEPS + 2)]
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        widened = [_widened(spec.engine, growth, with_mup) for with_mup in (True, False) for growth in GROWTHS]
        return [size for each in widened for size in _train(each, batches)]
    finally:
        dist.destroy_process_group()


def _widened(spec: EngineSpec, growth: int, with_mup: bool) -> EngineSpec:
    config, mup = build_config(spec), spec.model.mup
    assert mup
    width = mup.base_width * growth
    sizes: dict[str, Any] = {"hidden_size": width, "num_hidden_layers": BLOCKS}
    in_proportion = ["intermediate_size", "n_inner"]
    if has_fixed_head_size(spec) or mup.base_heads not in (None, config.num_attention_heads):
        in_proportion += ["num_attention_heads", "num_key_value_heads"]
    for key in ("num_attention_heads", *in_proportion):
        if value := getattr(config, key, None):
            sizes[key] = max(round(value * width / config.hidden_size), 1) if key in in_proportion else value
    replaced = (*WIDTH_KEYS, *HEAD_KEYS, "n_layer", "layer_types")
    settings = {key: value for key, value in spec.model.settings.items() if key not in replaced} | sizes
    model = spec.model.model_copy(update={"settings": settings, "mup": mup if with_mup else None, "freeze_layers": 0})
    optimizer = spec.optimizer.model_copy(update={"groups": []})
    return spec.model_copy(update={"model": model, "optimizer": optimizer, "pretrained": None, "peft": None})


def _train(spec: EngineSpec, batches: list[Tensor]) -> Iterator[Size]:
    model, outputs = build_model(spec, "fp32"), []
    blocks_of(model)[-1].register_forward_hook(lambda module, inputs, output: outputs.append(output))
    fully_shard(model, mesh=init_device_mesh("cpu", (1,), mesh_dim_names=("shard",)))
    optimizer = ShardedOptimizer(model, spec.optimizer, "torch", rate_factors(model, spec), exact=False)
    for updates, tokens in enumerate(batches):
        result = model(tokens, labels=tokens, use_cache=False)
        for activation, values in {"last block": outputs.pop(), "logits": result.logits}.items():
            rms = values.detach().square().mean().sqrt().item()
            yield Size(bool(spec.model.mup), model.config.hidden_size, updates, activation, rms)
        result.loss.backward()
        optimizer.step(spec.optimizer.lr)
        optimizer.zero_grad()
