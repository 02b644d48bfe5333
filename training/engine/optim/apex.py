"""apex's FusedAdam behind the state layout of torch's AdamW, so that a checkpoint moves between the two."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor


class ApexAdamW(torch.optim.Optimizer):
    def __init__(self, groups: Any, lr: float, betas: tuple[float, float], eps: float) -> None:
        from apex.optimizers import FusedAdam

        super().__init__(groups, {"lr": lr, "weight_decay": 0.0})
        fused_groups = [{key: group[key] for key in ("params", "weight_decay")} for group in self.param_groups]
        self.fused = FusedAdam(fused_groups, lr=lr, betas=betas, eps=eps, adam_w_mode=True)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        # torch counts steps per weight and apex per group, so weights that missed steps get a call of their own.
        by_steps_done: dict[int, list[list[Tensor]]] = defaultdict(lambda: [[] for _ in self.param_groups])
        for index, group in enumerate(self.param_groups):
            for weight in (p for p in group["params"] if p.grad is not None):
                steps_done = self._count_step(weight)
                if weight.numel():  # a trailing empty tensor makes apex skip its last kernel launch
                    by_steps_done[steps_done][index].append(weight)
        self.fused.state = self.state
        for steps_done, members in by_steps_done.items():
            for group, fused_group, weights in zip(self.param_groups, self.fused.param_groups, members, strict=True):
                fused_group.update(params=weights, lr=group["lr"], step=steps_done)
            self.fused.step()

    def _count_step(self, weight: Tensor) -> int:
        """Returns the count before this step: apex adds one before it uses it."""
        if not self.state[weight]:
            moments = {slot: torch.zeros_like(weight, dtype=torch.float32) for slot in ("exp_avg", "exp_avg_sq")}
            self.state[weight] = {"step": torch.zeros(()), **moments}
        self.state[weight]["step"] += 1
        return int(self.state[weight]["step"]) - 1
