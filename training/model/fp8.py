"""`train.fp8`: the blocks' matrix products in 8-bit floats, through torchao."""

import logging
import math
from typing import Any

from torch import Tensor, nn

from training.errors import UserError
from training.model.adapters import require
from training.model.structure import blocks_of

# The GPU's kernels need every side of a product to be a multiple of this, the number of tokens included.
FP8_MULTIPLE = 16


def check_fp8(model: nn.Module) -> None:
    require("torchao", "train.fp8")
    if not any(_suits(layer) for block in blocks_of(model) for layer in block.modules()):
        raise UserError(
            f"train.fp8: the model's blocks have no nn.Linear whose sizes are multiples of {FP8_MULTIPLE}, "
            "so nothing would run in fp8"
        )


def fp8_length(rows: int, length: int) -> int:
    """What a micro-batch's rows are padded to."""
    return length + -length % (FP8_MULTIPLE // math.gcd(rows, FP8_MULTIPLE))


def use_fp8(block: nn.Module, *, emulated: bool) -> None:
    """Scales come from the tensors at hand and weights keep their dtype, so a checkpoint is the same as without."""
    logging.getLogger("torchao").setLevel(logging.ERROR)  # it warns about kernels that are not used here
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    chosen = [name for name, layer in block.named_modules() if _suits(layer)]
    config = Float8LinearConfig(emulate=emulated)
    convert_to_float8_training(block, config=config, module_filter_fn=lambda _, name: name in chosen)
    for name in chosen:
        _only_while_training(block.get_submodule(name))


def _only_while_training(layer: Any) -> None:
    """An inline evaluation then measures the model that is exported, as an evaluation job does."""
    in_fp8 = layer.forward

    def forward(values: Tensor) -> Tensor:
        return in_fp8(values) if layer.training else nn.functional.linear(values, layer.weight, layer.bias)

    layer.forward = forward


def _suits(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and not (layer.in_features % FP8_MULTIPLE or layer.out_features % FP8_MULTIPLE)
