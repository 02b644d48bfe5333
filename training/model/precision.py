"""The dtypes behind each value of `train.precision`."""

from collections.abc import Iterable

import torch
from torch import nn

COMPUTE_DTYPE = {
    "fp32": torch.float32,
    "bf16-mixed": torch.bfloat16,
    "bf16-true": torch.bfloat16,
    "fp16-mixed": torch.float16,
}


def stored_dtype(precision: str) -> torch.dtype:
    return torch.bfloat16 if precision == "bf16-true" else torch.float32


def cast(parameters: Iterable[nn.Parameter], dtype: torch.dtype) -> None:
    """Unlike `Module.to`, this spares buffers: rotary frequencies must keep their 32 bits."""
    for parameter in parameters:
        if parameter.is_floating_point() and parameter.dtype != dtype:
            parameter.data = parameter.data.to(dtype)
