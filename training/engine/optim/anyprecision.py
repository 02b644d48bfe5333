"""AdamW whose state may be held in bf16, with Kahan compensation for bf16 weights."""

import math
from typing import Any

import torch
from torch import Tensor


class AnyPrecisionAdamW(torch.optim.Optimizer):
    """`dtypes` maps each slot to its dtype: `exp_avg`, `exp_avg_sq`, and `compensation` if Kahan's sum is wanted."""

    def __init__(
        self, groups: Any, lr: float, betas: tuple[float, float], eps: float, dtypes: dict[str, torch.dtype]
    ) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0})
        self.dtypes = dtypes

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad.float(), group)

    def _update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        # All arithmetic is in fp32 with one rounding per operation, so an element's place in its shard cannot matter.
        state = self.state[weight]
        for slot, dtype in self.dtypes.items():
            if slot not in state:
                state[slot] = torch.zeros_like(weight, dtype=dtype)
        step = state.setdefault("step", torch.zeros(())).add_(1).item()
        beta1, beta2 = group["betas"]
        momentum = (state["exp_avg"].float() * beta1).add_(gradient * (1 - beta1))
        variance = (state["exp_avg_sq"].float() * beta2).add_(gradient.square().mul_(1 - beta2))
        state["exp_avg"].copy_(momentum)
        state["exp_avg_sq"].copy_(variance)

        denominator = variance.sqrt_().mul_(1 / math.sqrt(1 - beta2**step)).add_(group["eps"])
        update = momentum.div_(denominator).mul_(-group["lr"] / (1 - beta1**step))
        before = weight.to(torch.float32, copy=True)
        if group["weight_decay"]:
            update.sub_(before * (group["lr"] * group["weight_decay"]))
        if "compensation" in self.dtypes:
            update.add_(state["compensation"].float())
        weight.copy_(before + update)
        if "compensation" in self.dtypes:
            state["compensation"].copy_(update.add_(before.sub_(weight.float())))
