"""Activation checkpointing and compilation. Both replace a block's `forward`, so no parameter is renamed."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

COMPILED_LENGTHS = 8
EXPENSIVE_OPERATIONS = ("aten::mm", "aten::addmm", "aten::_scaled_dot_product", "flash_attn::")


def recompute_in_backward(block: nn.Module, *, selective: bool) -> None:
    options = {"context_fn": partial(create_selective_checkpoint_contexts, _keep_products)} if selective else {}
    forward = block.forward

    def recomputed(*arguments: Any, **keywords: Any) -> Any:
        return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False, **options)

    block.forward = recomputed


def compile_block(block: nn.Module) -> None:
    # Dynamic shapes, or the fall-back after many shapes, would make a batch's kernel depend on the batches before it.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096
    block.forward = torch.compile(block.forward, dynamic=False)


def compiled_length(length: int, sequence_length: int) -> int:
    """Rounds a padded batch's length up to one of a few, since each is compiled separately."""
    stride = -(-sequence_length // COMPILED_LENGTHS)
    return max(length, min(-(-length // stride) * stride, sequence_length))


def _keep_products(context: Any, operation: Any, *arguments: Any, **keywords: Any) -> CheckpointPolicy:
    is_expensive = operation.name().startswith(EXPENSIVE_OPERATIONS)
    return CheckpointPolicy.MUST_SAVE if is_expensive else CheckpointPolicy.PREFER_RECOMPUTE
