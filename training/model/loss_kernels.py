"""The cross-entropy of a chunk of logits together with its gradient, written once for each way of running it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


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


def softmax_kernel(
    logits: Tensor, targets: Tensor, transform: LogitTransform, factor: Tensor | None
) -> tuple[Tensor, Tensor]:
    """For CPUs, where a second exponential is what costs. The loss is infinite if a target's probability underflows."""
    transformed = transform(logits.float())
    values = torch.softmax(transformed, dim=1, out=None if transform.soft_cap else transformed)
    of_targets = values.gather(1, targets[:, None])
    gradient = values.scatter_(1, targets[:, None], of_targets - 1)
    if factor is not None:
        gradient *= factor
    normal = torch.threshold(of_targets, torch.finfo(torch.float32).tiny, 0)  # subnormal numbers have too few digits
    return -normal.log().sum(), transform.chain(gradient, transformed).to(logits.dtype)


def log_softmax_kernel(
    logits: Tensor, targets: Tensor, transform: LogitTransform, factor: Tensor | None
) -> tuple[Tensor, Tensor]:
    """For GPUs without compilation."""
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


def z_loss_kernel(
    weight: float, logits: Tensor, targets: Tensor, transform: LogitTransform, factor: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Its loss has two parts: the cross-entropy, and weight x the squared log of the softmax's denominator."""
    transformed = transform(logits.float())
    log_z = transformed.logsumexp(dim=1, keepdim=True)
    losses = log_z - transformed.gather(1, targets[:, None])
    values = torch.sub(transformed, log_z, out=None if transform.soft_cap else transformed).exp_()
    values *= 1 + 2 * weight * log_z
    gradient = values.scatter_(1, targets[:, None], values.gather(1, targets[:, None]) - 1)
    if factor is not None:
        gradient *= factor
    parts = torch.stack([losses.sum(), weight * log_z.square().sum()])
    return parts, transform.chain(gradient, transformed).to(logits.dtype)


def flash_kernel(
    logits: Tensor, targets: Tensor, transform: LogitTransform, factor: Tensor | None
) -> tuple[Tensor, Tensor]:
    from flash_attn.losses.cross_entropy import CrossEntropyLoss

    with torch.enable_grad():
        logits = logits.detach().requires_grad_()
        loss = CrossEntropyLoss(reduction="sum", inplace_backward=True)(transform(logits), targets)
        return loss.detach(), torch.autograd.grad(loss, logits, factor)[0]
