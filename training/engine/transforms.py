"""Activation checkpointing and compilation. A block's `forward` is replaced, so no parameter is renamed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from training.model.fused_loss import chunk_rows
from training.model.loss_kernels import Kernel, fusable_kernel, log_softmax_kernel

COMPILED_LENGTHS = 8
EXPENSIVE_OPERATIONS = ("aten::mm", "aten::addmm", "aten::_scaled_", "flash_attn::", "flash_attn_3::", "torch_attn::")

# Two ranks, or a run and its resume, need not find the same kernel fastest, and kernels differ in how they round.
# torch's deterministic flag ends only some of the timing, and TORCHINDUCTOR_* variables can switch on more.
TIMED_CHOICES = (
    "benchmark_combo_kernel",
    "benchmark_epilogue_fusion",
    "benchmark_fusion",
    "combo_kernels",
    "coordinate_descent_tuning",
    "dynamic_scale_rblock",
    "incremental_autotune",
    "max_autotune",
    "max_autotune_gemm",
    "max_autotune_pointwise",
    "shape_padding",
    "triton.autotune_pointwise",
    "triton.mix_order_reduction_autotune_split_size",
    "triton.multi_kernel",
)
# Off unless a variable switches them on, which it may do on one cluster or in one job only.
OTHER_ROUNDINGS = (
    "batch_invariant",
    "cpp.dynamic_threads",
    "cpp.enable_unsafe_math_opt_flag",
    "cpp.use_decompose_tanh",
    "eager_numerics.division_rounding",
    "emulate_divison_rounding",  # as torch 2.10 spells it
    "emulate_precision_casts",
    "triton.cooperative_reductions",
    "triton.native_matmul",
    "use_fast_math",
)


def transform_block(block: nn.Module, checkpointing: bool | str, *, compiled: bool) -> None:
    # One graph break inside a checkpoint leaves the whole block uncompiled, so the checkpoint goes outside if it can.
    if checkpointing == "selective":
        _recompute_in_backward(block, selective=True)
    if compiled:
        # Dynamic shapes, or the fall-back after many shapes, would make a batch's kernel depend on earlier batches.
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096
        # transformers sets a context variable inside a block, for which a checkpointed one would silently stay eager.
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
        block.forward = _compile(block.forward)
    if checkpointing is True:
        _recompute_in_backward(block, selective=False)


def _recompute_in_backward(block: nn.Module, *, selective: bool) -> None:
    options: dict[str, Any] = {"use_reentrant": False}
    if selective:
        options["context_fn"] = partial(create_selective_checkpoint_contexts, _keep_products)
    forward = block.forward

    def recomputed(*arguments: Any, **keywords: Any) -> Any:
        return checkpoint(partial(forward, **keywords), *arguments, **options)

    block.forward = recomputed


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    options: dict[str, Any] = {}
    if torch.are_deterministic_algorithms_enabled():
        known = torch._inductor.list_options()  # each release of torch has others
        options = {name: False for name in TIMED_CHOICES + OTHER_ROUNDINGS if name in known}
        # The flag sets this for its own thread only, and on a GPU another thread compiles the backward pass.
        options["deterministic"] = True
    return torch.compile(function, dynamic=False, options=options)


def compiled_loss_kernel() -> Kernel:
    """Compiles for whole chunks of logits only, as the last chunk's size differs from batch to batch."""
    compiled = _compile(fusable_kernel)

    def dispatch(logits: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
        is_whole = len(logits) == chunk_rows(logits.shape[1], logits.device)
        return (compiled if is_whole else log_softmax_kernel)(logits, *arguments)

    return dispatch


def compiled_length(length: int, sequence_length: int) -> int:
    """Rounds a padded batch's length up to one of a few, since each is compiled separately."""
    stride = -(-sequence_length // COMPILED_LENGTHS)
    return max(length, min(-(-length // stride) * stride, sequence_length))


def _keep_products(context: Any, operation: Any, *arguments: Any, **keywords: Any) -> CheckpointPolicy:
    is_expensive = operation.name().startswith(EXPENSIVE_OPERATIONS)
    return CheckpointPolicy.MUST_SAVE if is_expensive else CheckpointPolicy.PREFER_RECOMPUTE
