"""The optimizers that `optimizer.name` can choose."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from training.engine.optim.anyprecision import AnyPrecisionAdamW
from training.engine.optim.apex import ApexAdamW
from training.errors import UserError
from training.settings.optimizer import Optimizer
from training.settings.user_code import load_definition

Groups = list[dict[str, Any]]


def _adamw(groups: Groups, settings: Optimizer, backend: str, exact: bool) -> torch.optim.Optimizer:
    if backend == "apex":
        return ApexAdamW(groups, settings.lr, settings.betas, settings.eps)
    # The fused CPU kernel rounds the tail of a tensor differently from its body, so its bits depend on the sharding.
    kernel: dict[str, Any] = {"foreach": False} if exact and groups[0]["params"][0].is_cpu else {"fused": True}
    return torch.optim.AdamW(groups, settings.lr, settings.betas, settings.eps, **kernel)


def _anyprecision(groups: Groups, settings: Optimizer, backend: str, exact: bool) -> torch.optim.Optimizer:
    return AnyPrecisionAdamW(groups, settings.lr, settings.betas, settings.eps, _anyprecision_dtypes(settings))


# Each of these works element by element, and is given plain tensors: the rank's own shards.
BUILT_IN: dict[str, Callable[[Groups, Optimizer, str, bool], torch.optim.Optimizer]] = {
    "adamw": _adamw,
    "anyprecision": _anyprecision,
    "muon": _adamw,  # for all but the blocks' matrices
}


def build_optimizer(groups: Groups, settings: Optimizer, backend: str, exact: bool) -> torch.optim.Optimizer:
    if settings.name in BUILT_IN:
        return BUILT_IN[settings.name](groups, settings, backend, exact)
    check_optimizer(settings)
    return load_definition(settings.name, "optimizer.name")(groups, lr=settings.lr, **settings.settings)


def check_optimizer(settings: Optimizer) -> None:
    if settings.name in BUILT_IN:
        return
    optimizer = load_definition(settings.name, "optimizer.name")
    if not (isinstance(optimizer, type) and issubclass(optimizer, torch.optim.Optimizer)):
        raise UserError(f"optimizer.name: {settings.name} is not a subclass of torch.optim.Optimizer")
    try:
        inspect.signature(optimizer).bind([], lr=settings.lr, **settings.settings)
    except TypeError as error:
        raise UserError(f"optimizer.settings: your class is called with groups, `lr` and these keys: {error}") from None


def slot_dtypes(settings: Optimizer, weight: Tensor) -> dict[str, torch.dtype]:
    """The per-element state of a built-in optimizer."""
    if settings.name == "anyprecision":
        return _anyprecision_dtypes(settings)
    return {"exp_avg": weight.dtype, "exp_avg_sq": weight.dtype}


def state_bytes(settings: Optimizer, weight: Tensor) -> int:
    """A user's optimizer is taken to need as much as AdamW."""
    return weight.numel() * sum(dtype.itemsize for dtype in slot_dtypes(settings, weight).values())


def _anyprecision_dtypes(settings: Optimizer) -> dict[str, torch.dtype]:
    names = {"exp_avg": settings.momentum_dtype, "exp_avg_sq": settings.variance_dtype}
    if settings.kahan:
        names["compensation"] = settings.compensation_dtype
    return {slot: getattr(torch, name) for slot, name in names.items()}
