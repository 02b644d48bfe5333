"""apex's FusedAdam behind the state layout of torch's AdamW, so that a checkpoint moves between the two."""

from typing import Any

import torch


class ApexAdamW(torch.optim.Optimizer):
    def __init__(self, groups: Any, lr: float, betas: tuple[float, float], eps: float) -> None:
        from apex.optimizers import FusedAdam

        super().__init__(groups, {"lr": lr, "weight_decay": 0.0})
        # A trailing empty tensor makes apex skip its last kernel launch, and an empty group is an error there.
        self.filled_groups = [group for group in self.param_groups if any(p.numel() for p in group["params"])]
        fused_groups = [
            {"params": [p for p in group["params"] if p.numel()], "weight_decay": group["weight_decay"]}
            for group in self.filled_groups
        ]
        self.fused = FusedAdam(fused_groups, lr=lr, betas=betas, eps=eps, adam_w_mode=True) if fused_groups else None

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for weight in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            if not self.state[weight]:
                moments = {slot: torch.zeros_like(weight, dtype=torch.float32) for slot in ("exp_avg", "exp_avg_sq")}
                self.state[weight] = {"step": torch.zeros(()), **moments}
            self.state[weight]["step"] += 1
        if self.fused is None:
            return
        self.fused.state = self.state
        for group, fused_group in zip(self.filled_groups, self.fused.param_groups, strict=True):
            # apex counts steps per group, and adds one before it uses the count.
            steps = [int(self.state[p]["step"]) for p in group["params"] if p.grad is not None]
            fused_group.update(lr=group["lr"], step=max(steps, default=1) - 1)
        self.fused.step()
