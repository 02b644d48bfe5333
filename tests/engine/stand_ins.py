"""CPU stand-ins for apex and flash-attn, with their signatures, layouts and restrictions."""

import sys
from collections import Counter
from types import SimpleNamespace

import torch

calls = Counter()


def install():
    """For a rank's process only: nothing removes them again."""
    sys.modules["apex.optimizers"] = SimpleNamespace(FusedAdam=StandInFusedAdam)
    sys.modules["flash_attn.losses.cross_entropy"] = SimpleNamespace(CrossEntropyLoss=StandInCrossEntropyLoss)
    sys.modules["flash_attn"] = SimpleNamespace(
        flash_attn_func=stand_in_attention, flash_attn_varlen_func=stand_in_varlen_attention
    )


class StandInFusedAdam(torch.optim.Optimizer):
    def __init__(
        self, params, lr=1e-3, bias_correction=True, betas=(0.9, 0.999), eps=1e-8, adam_w_mode=True, weight_decay=0.0
    ):
        assert bias_correction is True and adam_w_mode is True
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def step(self, closure=None):
        calls["apex"] += 1
        for group in self.param_groups:
            assert group["params"], "apex reads the device of each group's first parameter"
            step = group["step"] = group.get("step", 0) + 1
            beta1, beta2 = group["betas"]
            for p in (p for p in group["params"] if p.grad is not None):
                assert p.data_ptr() and p.grad.data_ptr() and p.numel(), "the kernel takes raw pointers"
                state = self.state[p]
                if not state:
                    state.update(exp_avg=torch.zeros_like(p).float(), exp_avg_sq=torch.zeros_like(p).float())
                assert state["exp_avg"].dtype == state["exp_avg_sq"].dtype == torch.float32
                mean = state["exp_avg"].lerp_(p.grad, 1 - beta1) / (1 - beta1**step)
                square = state["exp_avg_sq"].lerp_(p.grad**2, 1 - beta2) / (1 - beta2**step)
                p.data -= group["lr"] * (mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * p.data)


class StandInCrossEntropyLoss(torch.nn.Module):
    def __init__(self, ignore_index=-100, reduction="mean", *, inplace_backward=False):
        super().__init__()
        self.options, self.overwrites = {"ignore_index": ignore_index, "reduction": reduction}, inplace_backward

    def forward(self, input, target):
        calls["cross_entropy"] += 1
        assert input.ndim == 2 and target.shape == input.shape[:1]
        logits = input.float().clone()
        if self.overwrites:
            logits.register_hook(lambda gradient: input.data.copy_(gradient))
        return torch.nn.functional.cross_entropy(logits, target, **self.options)


def stand_in_attention(
    q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, *, deterministic=False
):
    """Takes and returns (batch, length, heads, width). Keys and values may have fewer heads."""
    calls["attention"] += 1
    assert q.dtype == k.dtype == v.dtype and q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert deterministic, "the tests run under `repeatable`"
    k, v = (tensor.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for tensor in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
    if softcap > 0:
        scores = (scores / softcap).tanh() * softcap
    back = torch.arange(q.shape[1])[:, None] - torch.arange(k.shape[1])
    hidden = ((back < 0) & causal) | ((back > window_size[0]) & (window_size[0] >= 0))
    weights = torch.nn.functional.dropout(scores.masked_fill(hidden, -torch.inf).softmax(-1), dropout_p)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v).contiguous()


def stand_in_varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *rest, **options):
    """Takes and returns (tokens, heads, width)."""
    calls["varlen"] += 1
    assert cu_seqlens_q.dtype == torch.int32 and torch.equal(cu_seqlens_q, cu_seqlens_k) and cu_seqlens_q[0] == 0
    lengths = cu_seqlens_q.diff().tolist()
    assert max_seqlen_q == max_seqlen_k == max(lengths)
    documents = zip(*(tensor[None].split(lengths, dim=1) for tensor in (q, k, v)), strict=True)
    return torch.cat([stand_in_attention(*document, *rest, **options)[0] for document in documents])
