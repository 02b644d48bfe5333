"""The output layer and the cross-entropy as one operation that never holds all the logits.

A chunk of tokens goes from hidden states to logits, loss and gradients at once, so nothing is computed twice.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

LOGITS_PER_CHUNK = {"cpu": 2**25, "cuda": 2**29}


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to the result of its output layer."""

    scale: float = 1.0
    soft_cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.soft_cap) * self.soft_cap if self.soft_cap else logits

    def chain(self, gradient: Tensor, transformed: Tensor) -> Tensor:
        """From the gradient of the transformed logits to that of the plain ones."""
        if self.soft_cap:
            gradient = gradient * (1 - (transformed / self.soft_cap).square())
        return gradient * self.scale if self.scale != 1 else gradient


# (logits, targets, transform, factor) -> the summed loss, and the gradient of factor x loss. It may overwrite logits.
Kernel = Callable[[Tensor, Tensor, LogitTransform, Tensor | None], tuple[Tensor, Tensor]]


def in_place_kernel(
    logits: Tensor, targets: Tensor, transform: LogitTransform, factor: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Makes as few passes over the logits as single operations allow."""
    transformed = transform(logits.float())
    values = torch.log_softmax(transformed, dim=1, out=None if transform.soft_cap else transformed)
    of_targets = values.gather(1, targets[:, None])
    gradient = values.exp_().scatter_(1, targets[:, None], of_targets.expm1())
    if factor is not None:
        gradient *= factor
    return -of_targets.sum(), transform.chain(gradient, transformed).to(logits.dtype)


def fusable_kernel(
    logits: Tensor, targets: Tensor, transform: LogitTransform, factor: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Written for torch.compile, which turns it into one GPU kernel."""
    transformed = transform(logits.float())
    values = transformed.log_softmax(dim=1)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    gradient = (values.exp() - is_target.float()) * (1 if factor is None else factor)
    losses = -torch.where(is_target, values, 0).sum(dim=1)
    return losses.sum(), transform.chain(gradient, transformed).to(logits.dtype)


def flash_kernel(
    logits: Tensor, targets: Tensor, transform: LogitTransform, factor: Tensor | None
) -> tuple[Tensor, Tensor]:
    from flash_attn.losses.cross_entropy import CrossEntropyLoss

    with torch.enable_grad():
        logits = logits.detach().requires_grad_()
        loss = CrossEntropyLoss(reduction="sum", inplace_backward=True)(transform(logits), targets)
        return loss.detach(), torch.autograd.grad(loss, logits, factor)[0]


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    factor: float,
    kernel: Kernel,
) -> tuple[Tensor, Tensor]:
    """Returns factor x the summed loss, to be differentiated, and the summed loss itself."""
    if torch.is_grad_enabled():
        return _LinearCrossEntropy.apply(hidden, weight, bias, targets, transform, factor, kernel)
    loss = hidden.new_zeros((), dtype=torch.float32)
    for rows, logits in _logit_chunks(hidden, weight, bias):
        values = transform(logits.float())
        loss -= torch.log_softmax(values, dim=1, out=values).gather(1, targets[rows, None]).sum()
    return loss * factor, loss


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
            loss += chunk_loss
            torch.mm(logits_grad, weight, out=hidden_grad[rows])
            if weight_grad is not None:
                _add_product(weight_grad, logits_grad.T, hidden[rows])
            if bias_grad is not None:
                bias_grad += logits_grad.sum(dim=0, dtype=torch.float32)
        ctx.gradients = (hidden_grad, weight_grad, bias_grad)
        ctx.mark_non_differentiable(loss)
        return loss * factor, loss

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
