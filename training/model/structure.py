"""Finds the parts of any model: its blocks, its output layer and the tensors that a checkpoint holds."""

from collections import Counter
from typing import Any

from torch import Tensor, nn

# In a checkpoint, the moving average of a weight has its name with this in front.
AVERAGED = "averaged/"


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The decoder blocks: the members of the ModuleList with the most parameters."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=count_parameters, default=[]))


def independent_blocks(model: nn.Module) -> list[nn.Module]:
    """The blocks that share no parameter with anything outside them, and so can live apart from the rest."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    return [block for block in blocks_of(model) if all(uses[id(parameter)] == 1 for parameter in block.parameters())]


def output_layer_of(model: Any) -> nn.Module | None:
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def count_parameters(module: nn.Module) -> int:
    return sum(logical_size(parameter) for parameter in module.parameters())


def logical_size(parameter: Tensor) -> int:
    """The number of weights, also where bitsandbytes packs two into a byte."""
    packed = getattr(parameter, "quant_state", None)
    return packed.shape.numel() if packed else parameter.numel()


def all_weights(model: nn.Module) -> dict[str, Tensor]:
    """Parameters, tied ones once, and persistent buffers."""
    persistent = model.state_dict().keys()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in persistent}
    return dict(model.named_parameters()) | buffers


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def saved_weights(model: nn.Module) -> dict[str, Tensor]:
    """What a checkpoint holds. The base under an adapter is rebuilt from its source instead."""
    return dict(trainable(model)) if hasattr(model, "peft_config") else all_weights(model)
