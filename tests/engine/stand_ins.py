"""CPU stand-ins for apex and flash-attn's attention, with their signatures, layouts and restrictions.

They follow the source of flash-attn 2.7.4 and 2.8.3, of flash-attn 3 in August 2026 and of apex in July 2026. An
argument that samerun has no use for keeps its place in the signature, and is refused.
"""

import sys
from collections import Counter
from types import SimpleNamespace

import torch

calls = Counter()
deterministic_flags = set()  # the values of `deterministic` that attention was called with
attention_dtypes = {torch.float16, torch.bfloat16}


def install(*, allow_fp32=True):
    """For a rank's process only: nothing removes them again.

    The real attention kernels refuse fp32, which a close comparison with torch's paths needs.
    """
    if allow_fp32:
        attention_dtypes.add(torch.float32)
    else:
        attention_dtypes.discard(torch.float32)
    sys.modules["apex.optimizers"] = SimpleNamespace(FusedAdam=StandInFusedAdam)
    sys.modules["flash_attn"] = SimpleNamespace(
        flash_attn_func=stand_in_attention, flash_attn_varlen_func=stand_in_varlen_attention
    )
    sys.modules["flash_attn_interface"] = SimpleNamespace(
        flash_attn_func=stand_in_attention3, flash_attn_varlen_func=stand_in_varlen_attention3
    )


class StandInFusedAdam(torch.optim.Optimizer):
    def __init__(
        self, params, lr=1e-3, bias_correction=True, betas=(0.9, 0.999), eps=1e-8, adam_w_mode=True, weight_decay=0.0,
        amsgrad=False, set_grad_none=True, capturable=False, master_weights=False,
    ):  # fmt: skip
        assert bias_correction is True and adam_w_mode is True
        assert set_grad_none and not (amsgrad or capturable or master_weights), "not in the stand-in"
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        self.first_sizes = [len(group["params"]) for group in self.param_groups]

    def zero_grad(self):
        super().zero_grad()

    def step(self, closure=None):
        calls["apex"] += 1
        # apex skips the groups, and the places in a group, that it was not built with.
        for group, size in zip(self.param_groups, self.first_sizes, strict=False):
            if not group["params"]:
                continue
            step = group["step"] = group.get("step", 0) + 1
            beta1, beta2 = group["betas"]
            for p in (p for p in group["params"][:size] if p.grad is not None):
                assert p.data_ptr() and p.grad.data_ptr() and p.numel(), "the kernel takes raw pointers"
                state = self.state[p]
                if not state:
                    state.update(exp_avg=torch.zeros_like(p).float(), exp_avg_sq=torch.zeros_like(p).float())
                assert state["exp_avg"].dtype == state["exp_avg_sq"].dtype == torch.float32
                for tensor in (p, p.grad, state["exp_avg"], state["exp_avg_sq"]):
                    assert tensor.is_contiguous(), "the kernel takes contiguous tensors"
                    assert (tensor.device, tensor.numel()) == (p.device, p.numel())
                mean = state["exp_avg"].lerp_(p.grad.float(), 1 - beta1) / (1 - beta1**step)
                square = state["exp_avg_sq"].lerp_(p.grad.float() ** 2, 1 - beta2) / (1 - beta2**step)
                p.data -= group["lr"] * (mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * p.data)


def stand_in_attention(
    q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
    deterministic=False, return_attn_probs=False,
):  # fmt: skip
    """Takes and returns (batch, length, heads, width). Keys and values may have fewer heads."""
    calls["attention"] += 1
    assert alibi_slopes is None and not return_attn_probs, "not in the stand-in"
    _check_flash2(q, v, dropout_p, softcap)
    return _attend(q, k, v, softmax_scale, causal, window_size, softcap, deterministic, dropout_p)


def stand_in_varlen_attention(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False,
    block_table=None,
):  # fmt: skip
    """Takes and returns (tokens, heads, width)."""
    calls["varlen"] += 1
    assert alibi_slopes is block_table is None and not return_attn_probs, "not in the stand-in"
    _check_flash2(q, v, dropout_p, softcap)
    documents = _documents(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = (softmax_scale, causal, window_size, softcap, deterministic, dropout_p)
    return torch.cat([_attend(*document, *options)[0] for document in documents])


def stand_in_attention3(
    q, k, v, softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
    window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False,
    sm_margin=0, return_attn_probs=False,
):  # fmt: skip
    """flash-attn 3: the layout of flash-attn 2, without dropout."""
    calls["attention3"] += 1
    assert qv is q_descale is k_descale is v_descale is pack_gqa is None, "not in the stand-in"
    assert num_splits == 1 and not (attention_chunk or sm_margin or return_attn_probs), "not in the stand-in"
    _check_flash3(q, v, deterministic)
    return _attend(q, k, v, softmax_scale, causal, window_size, softcap, deterministic)


def stand_in_varlen_attention3(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, seqused_k=None,
    softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None, window_size=(-1, -1),
    attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False, sm_margin=0,
    return_attn_probs=False,
):  # fmt: skip
    calls["varlen3"] += 1
    assert seqused_q is seqused_k is qv is q_descale is k_descale is v_descale is None, "not in the stand-in"
    assert num_splits == 1 and pack_gqa is None, "not in the stand-in"
    assert not (attention_chunk or sm_margin or return_attn_probs), "not in the stand-in"
    _check_flash3(q, v, deterministic)
    documents = _documents(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = (softmax_scale, causal, window_size, softcap, deterministic)
    return torch.cat([_attend(*document, *options)[0] for document in documents])


def _check_flash2(q, v, dropout_p, softcap):
    """flash-attn 2 pads a head's width to a multiple of 8 itself."""
    assert v.shape[-1] == q.shape[-1], "flash-attn 2 needs values as wide as the queries"
    assert not (softcap > 0 and dropout_p > 0), "flash-attn 2 has no dropout together with a soft cap"


def _check_flash3(q, v, deterministic):
    width, value_width = q.shape[-1], v.shape[-1]
    assert width % 8 == value_width % 8 == 0, "flash-attn 3 needs head widths that are multiples of 8"
    unequal_pair = (128 < width <= 192 and 96 < value_width <= 128) or (width <= 64 and value_width <= 256)
    assert width == value_width or unequal_pair, "flash-attn 3 has no kernel for this pair of widths"
    if deterministic and torch.is_grad_enabled():
        assert max(width, value_width) <= 192, "flash-attn 3 has no deterministic backward for heads wider than 192"


def _documents(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k):
    assert cu_seqlens_q.dtype == torch.int32 and torch.equal(cu_seqlens_q, cu_seqlens_k) and cu_seqlens_q[0] == 0
    assert cu_seqlens_q.device == q.device and cu_seqlens_q.is_contiguous()
    lengths = cu_seqlens_q.diff().tolist()
    assert type(max_seqlen_q) is type(max_seqlen_k) is int and max_seqlen_q == max_seqlen_k == max(lengths)
    return zip(*(tensor[None].split(lengths, dim=1) for tensor in (q, k, v)), strict=True)


def _attend(q, k, v, softmax_scale, causal, window_size, softcap, deterministic, dropout_p=0.0):
    deterministic_flags.add(deterministic)
    assert q.dtype == k.dtype == v.dtype and q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert q.dtype in attention_dtypes, "flash-attn takes fp16 and bf16 only"
    assert q.shape[-1] <= 256, "flash-attn takes heads up to 256 wide"
    assert q.shape[2] % k.shape[2] == 0, "the number of key heads must divide that of query heads"
    dtype, scale = q.dtype, q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    with torch.autocast(q.device.type, enabled=False):  # the kernels add up in fp32
        k, v = (tensor.float().repeat_interleave(q.shape[2] // k.shape[2], dim=2) for tensor in (k, v))
        scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k) * scale
        if softcap > 0:
            scores = (scores / softcap).tanh() * softcap
        # The last query lines up with the last key. A negative edge is no edge, and `causal` sets the right one.
        queries, keys = (torch.arange(-tensor.shape[1], 0, device=q.device) for tensor in (q, k))
        back, left, right = queries[:, None] - keys, window_size[0], 0 if causal else window_size[1]
        hidden = ((back > left) & (left >= 0)) | ((-back > right) & (right >= 0))
        weights = torch.nn.functional.dropout(scores.masked_fill(hidden, -torch.inf).softmax(-1), dropout_p)
        return torch.einsum("bhqk,bkhd->bqhd", weights, v).to(dtype).contiguous()
