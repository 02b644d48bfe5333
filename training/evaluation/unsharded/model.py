"""A trained model outside training: in one process, without a process group, on one device or spread over several."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from training.errors import UserError
from training.model.attention import supported_backends
from training.model.build import CPU, build_model, build_skeleton, materialize
from training.model.config import build_config, is_user_model
from training.model.on_disk import large_tensors_on_disk
from training.model.precision import COMPUTE_DTYPE, cast
from training.model.structure import count_parameters, independent_blocks, saved_weights, trainable
from training.settings.resolved import EngineSpec

Weights = Mapping[str, Tensor]  # each is asked for once, so a checkpoint can be read a tensor at a time


@torch.no_grad()
def load_model(
    spec: EngineSpec, weights: Weights, devices: Sequence[torch.device], precision: str, scratch: Path | None = None
) -> nn.Module:
    """The model in eval mode, in the dtype that training computes in. Inputs and results are on the first device."""
    dtype, first = COMPUTE_DTYPE[precision], devices[0]
    if spec.model.quantization:
        model = restore(weights, build_model(spec, precision, _attention(spec), first))
        cast(trainable(model).values(), dtype)
        return model.eval()
    model = blank_model(spec, precision, scratch)
    places = _deal_blocks(model, devices)
    homes = {id(tensor): device for block, device in places.items() for tensor in block.parameters()}
    restore(weights, model, lambda parameter, value: value.to(homes.get(id(parameter), first), dtype))
    cast(model.parameters(), dtype)
    _move_to_places(model, first, places)
    return model.eval()


def blank_model(spec: EngineSpec, precision: str, scratch: Path | None) -> Any:
    """All that a checkpoint does not hold: a skeleton, or under an adapter the base with its weights."""
    if not spec.peft:
        return build_skeleton(spec, precision, _attention(spec))
    with large_tensors_on_disk(scratch):
        return build_model(spec, precision, _attention(spec), CPU)


@torch.no_grad()
def restore(
    weights: Weights,
    model: Any,
    convert: Callable[[nn.Parameter, Tensor], Tensor] = lambda parameter, value: value.to(parameter.dtype),
) -> Any:
    """Fills a blank model. `convert` gives a skeleton's parameter its dtype and device."""
    targets = saved_weights(model)
    if differing := targets.keys() ^ weights.keys():
        raise UserError(f"model: the checkpoint belongs to another model; only one of the two has {min(differing)}")

    def read(name: str) -> Tensor:
        value, shape = weights[name], targets[name].shape
        if value.shape != shape:
            raise UserError(f"model: {name} is {list(shape)}, but {list(value.shape)} in the checkpoint")
        return value

    for name, target in targets.items():
        if not target.is_meta:
            target.copy_(read(name))
    materialize(model, lambda name, parameter: convert(parameter, read(name)))
    return model


def _attention(spec: EngineSpec) -> str:
    if is_user_model(spec) or spec.model.attention == "eager":
        return "eager"
    return "sdpa" if "sdpa" in supported_backends(build_config(spec)) else "eager"


def _deal_blocks(model: nn.Module, devices: Sequence[torch.device]) -> dict[nn.Module, torch.device]:
    """In order, and so that all devices hold about as much. What lies outside the blocks is on the first."""
    blocks, total = independent_blocks(model), count_parameters(model)
    dealt, places = total - sum(map(count_parameters, blocks)), {}
    for block in blocks:
        size = count_parameters(block)
        places[block] = devices[min((dealt + size // 2) * len(devices) // total, len(devices) - 1)]
        dealt += size
    return places


def _move_to_places(model: nn.Module, first: torch.device, places: dict[nn.Module, torch.device]) -> None:
    def send(value: Any, device: torch.device) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), value)

    homes = {module: device for block, device in places.items() for module in block.modules()}
    for module in model.modules():
        device = homes.get(module, first)
        module._buffers = send(module._buffers, device)
        for parameter in module.parameters(recurse=False):
            if parameter.device != device:  # the base under an adapter
                parameter.data = parameter.data.to(device)
    for block, device in places.items():
        if device != first:
            block.register_forward_pre_hook(lambda _, *inputs, to=device: send(inputs, to), with_kwargs=True)
            block.register_forward_hook(lambda _, inputs, output: send(output, first))
