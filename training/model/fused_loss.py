"""The output layer and the cross-entropy as one operation that never holds all the logits.

A chunk of tokens goes from hidden states to logits, loss and gradients at once, so nothing is computed twice.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from training.model.loss_kernels import Kernel, LogitTransform

LOGITS_PER_CHUNK = {"cpu": 2**25, "cuda": 2**29}


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    factor: float,
    kernel: Kernel,
) -> tuple[Tensor, Tensor]:
    """Returns factor x the summed loss, to be differentiated, and the summed loss itself, in the kernel's parts."""
    if torch.is_grad_enabled():
        return _LinearCrossEntropy.apply(hidden, weight, bias, targets, transform, factor, kernel)
    loss = _loss_alone(hidden, weight, bias, targets, transform)
    return loss * factor, loss


def _loss_alone(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
) -> Tensor:
    loss = hidden.new_zeros((), dtype=torch.float32)
    for rows, logits in _logit_chunks(hidden, weight, bias):
        values = transform(logits.float())
        loss -= torch.log_softmax(values, dim=1, out=values).gather(1, targets[rows, None]).sum()
    return loss


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        factor: float,
        kernel: Kernel,
    ) -> tuple[Tensor, Tensor]:
        loss = hidden.new_zeros((), dtype=torch.float32)
        # Loss scaling must come before the rounding to fp16. Otherwise it is cheaper to scale the results.
        early_factor = torch.full_like(loss, factor) if hidden.dtype == torch.float16 else None
        ctx.late_factor = factor if early_factor is None else 1.0
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if weight.requires_grad else None
        bias_grad = torch.zeros_like(bias, dtype=torch.float32) if bias is not None and bias.requires_grad else None
        for rows, logits in _logit_chunks(hidden, weight, bias):
            chunk_loss, logits_grad = kernel(logits, targets[rows], transform, early_factor)
            loss = loss + chunk_loss
            torch.mm(logits_grad, weight, out=hidden_grad[rows])
            if weight_grad is not None:
                _add_product(weight_grad, logits_grad.T, hidden[rows])
            if bias_grad is not None:
                bias_grad += logits_grad.sum(dim=0, dtype=torch.float32)
        # `softmax_kernel` may have met a token with a loss above 87. Its gradient is right.
        if loss.is_cpu and not loss.ndim and loss.isinf():
            loss = _loss_alone(hidden, weight, bias, targets, transform)
        ctx.gradients = (hidden_grad, weight_grad, bias_grad)
        ctx.mark_non_differentiable(loss)
        return loss.sum() * factor, loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients, factor = ctx.gradients, None, upstream * ctx.late_factor
        return *(None if gradient is None else gradient.mul_(factor) for gradient in gradients), *[None] * 4


def chunk_rows(vocabulary: int, device: torch.device) -> int:
    """A power of two, which divides the usual micro-batches."""
    rows = min(max(LOGITS_PER_CHUNK[device.type] // vocabulary, 128), 4096)
    return 1 << (rows.bit_length() - 1)


def _logit_chunks(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk overwrites the one before."""
    size = chunk_rows(len(weight), hidden.device)
    buffer = hidden.new_empty(min(size, len(hidden)), len(weight))
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        logits = buffer[: len(hidden[rows])]
        if bias is None:
            yield rows, torch.mm(hidden[rows], weight.T, out=logits)
        else:
            yield rows, torch.addmm(bias, hidden[rows], weight.T, out=logits)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right
