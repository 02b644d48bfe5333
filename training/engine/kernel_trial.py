"""Runs a kernel several times on the same numbers. Some ignore the request to be deterministic.

flash-attn 3 as of 2.8.3 is one: its backward pass adds with atomic operations, in whichever order they finish.
"""

from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from training.data.batches.samples import MicroBatch
from training.engine.between_ranks import from_all_ranks
from training.engine.process import use_deterministic_kernels
from training.model.attention import MASK_FREE_NAMES
from training.model.config import build_config
from training.model.inputs import to_device
from training.model.loss_kernels import LogitTransform, flash_kernel
from training.model.precision import COMPUTE_DTYPE
from training.settings.resolved import EngineSpec

RUNS = 3
TRIAL_LOGITS = (512, 32768)

Pass = Callable[[], tuple[Tensor, ...]]


def repeats_its_bits(spec: EngineSpec, device: torch.device, field: str, kernel: str, precision: str) -> bool:
    """On every rank. All ranks must call."""
    # On a CPU, torch's own attention has no atomic sums, and the trial of a whole pass is enough.
    if field not in ("attention", "loss") or (device.type, kernel) == ("cpu", "sdpa"):
        return True
    use_deterministic_kernels(True)
    torch.manual_seed(0)
    dtype = COMPUTE_DTYPE[precision]
    run = _attention_pass(spec, kernel, dtype, device) if field == "attention" else _loss_pass(dtype, device)
    first = run()
    return all(from_all_ranks(all(all(map(torch.equal, first, run())) for _ in range(RUNS - 1))))


def _attention_pass(spec: EngineSpec, kernel: str, dtype: torch.dtype, device: torch.device) -> Pass:
    """With the model's heads, on a row of the real length: in a short one, no sum is long enough to differ."""
    config, length = build_config(spec).get_text_config(), spec.sequence_length
    heads = getattr(config, "num_attention_heads", 1)
    shared = getattr(config, "num_key_value_heads", None) or heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    inputs = [
        torch.randn(1, count, length, width, dtype=dtype, device=device, requires_grad=True)
        for count in (heads, shared, shared)
    ]
    upstream = torch.randn(1, length, heads, width, dtype=dtype, device=device)
    module = SimpleNamespace(is_causal=True, num_key_value_groups=heads // shared)
    positions = np.arange(length)[None]
    row = MicroBatch(positions, positions, positions if spec.isolate_documents else None)
    attend, documents = AttentionInterface()[MASK_FREE_NAMES[kernel]], to_device(row, device).documents

    def run() -> tuple[Tensor, ...]:
        output = attend(module, *inputs, documents=documents)[0]
        return output, *torch.autograd.grad(output, inputs, upstream)

    return run


def _loss_pass(dtype: torch.dtype, device: torch.device) -> Pass:
    logits = torch.randn(TRIAL_LOGITS, dtype=dtype, device=device)
    targets = torch.randint(TRIAL_LOGITS[1], TRIAL_LOGITS[:1], device=device)
    return lambda: flash_kernel(logits.clone(), targets, LogitTransform(), None)
