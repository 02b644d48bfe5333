"""The output layer and the cross-entropy as one operation that never holds all the logits.

A chunk of tokens goes from hidden states to logits, loss and gradients at once, so nothing is computed twice.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**28}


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
Kernel = Callable[[Tensor, Tensor, LogitTransform, Tensor], tuple[Tensor, Tensor]]


def torch_kernel(logits: Tensor, targets: Tensor, transform: LogitTransform, factor: Tensor) -> tuple[Tensor, Tensor]:
    transformed = transform(logits.float())
    log_probabilities = transformed.log_softmax(dim=1)
    loss = -log_probabilities.gather(1, targets[:, None]).sum()
    probabilities = log_probabilities.exp_()
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    gradient = torch.where(is_target, probabilities - 1, probabilities).mul_(factor)
    return loss, transform.chain(gradient, transformed).to(logits.dtype)


def flash_kernel(logits: Tensor, targets: Tensor, transform: LogitTransform, factor: Tensor) -> tuple[Tensor, Tensor]:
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
    """Returns factor x the summed loss, to be differentiated, and the summed loss itself.

    The factor is applied before gradients are rounded to 16 bits, as loss scaling requires.
    """
    if torch.is_grad_enabled():
        return _LinearCrossEntropy.apply(hidden, weight, bias, targets, transform, factor, kernel)
    loss = hidden.new_zeros((), dtype=torch.float32)
    for rows in _chunks(hidden, weight):
        logits = transform(functional.linear(hidden[rows], weight, bias).float())
        loss += functional.cross_entropy(logits, targets[rows], reduction="sum")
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
        factor_on_device = torch.full_like(loss, factor)
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if weight.requires_grad else None
        bias_grad = torch.zeros_like(bias, dtype=torch.float32) if bias is not None and bias.requires_grad else None
        for rows in _chunks(hidden, weight):
            logits = functional.linear(hidden[rows], weight, bias)
            chunk_loss, logits_grad = kernel(logits, targets[rows], transform, factor_on_device)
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
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if gradient is None else gradient.mul_(upstream) for gradient in gradients), *[None] * 4


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    size = max(128, LOGITS_PER_CHUNK[hidden.device.type] // len(weight) // 128 * 128)
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right
