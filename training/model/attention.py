"""Causal attention without a mask, through SDPA, cuDNN or flash-attn.

transformers' own paths build an L x L mask for packed documents, and wait for the device to learn whether they need
one. These take the documents' lengths from the host instead. Models that need a mask stay on transformers' paths.

A compiled block must not depend on those lengths. It hands the documents' boundaries to a kernel that takes them, and
builds a mask only where there is no such kernel.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from training.model.config import head_size, model_class
from training.model.inputs import Documents
from training.model.shared_prompts import sharing_prompts
from training.model.split_attention import splittable

# transformers treats any name that contains "flash" as one of its own.
MASK_FREE_NAMES = {
    "sdpa": "samerun_sdpa",
    "cudnn": "samerun_cudnn",
    "flash": "samerun_varlen",
    "flash3": "samerun_varlen3",
}
# SDPA goes on to the next of these where cuDNN has no kernel for a shape.
CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
DROPOUT_KEYS = ("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob")
PLAIN_LAYERS = {"full_attention", "sliding_attention"}
VARLEN_PARAMETERS = frozenset(inspect.signature(varlen_attn).parameters)


def supported_backends(config: Any) -> list[str]:
    """The attention backends that compute this model correctly."""
    text, mask_free = config.get_text_config(), _works_without_mask(config)
    has_soft_cap = getattr(text, "attn_logit_softcapping", None) is not None
    has_dropout = any(getattr(text, key, 0) for key in DROPOUT_KEYS)
    supported = {
        "flash3": mask_free and not has_dropout and _flash3_takes(text),
        "cudnn": mask_free and not has_soft_cap,
        "flash": mask_free,
        "sdpa": model_class(config)._supports_sdpa and not has_soft_cap,
        "eager": True,
    }
    return [name for name, works in supported.items() if works]


def stock_implementation(backend: str) -> str:
    """What a model is built with, before `use_mask_free_attention`."""
    return "sdpa" if backend in ("sdpa", "cudnn") else "eager"


def has_short_window(config: Any, sequence_length: int) -> bool:
    return (getattr(config.get_text_config(), "sliding_window", None) or sequence_length) < sequence_length


def use_mask_free_attention(config: Any, backend: str, sequence_length: int) -> None:
    needs_no_mask = backend != "eager" and _works_without_mask(config) and not has_short_window(config, sequence_length)
    if backend in ("flash", "flash3") or needs_no_mask:
        config._attn_implementation = MASK_FREE_NAMES[backend]


def is_mask_free(config: Any) -> bool:
    return config._attn_implementation in MASK_FREE_NAMES.values()


@contextmanager
def stock_attention(config: Any) -> Iterator[None]:
    """Meanwhile the model can be called like any transformers model, with a mask and a cache."""
    own = config._attn_implementation
    if is_mask_free(config):
        config._attn_implementation = "sdpa" if "sdpa" in supported_backends(config) else "eager"
    try:
        yield
    finally:
        config._attn_implementation = own


def has_plain_layers(config: Any) -> bool:
    layer_types = getattr(config.get_text_config(), "layer_types", None) or []
    return set(layer_types) <= PLAIN_LAYERS


def _works_without_mask(config: Any) -> bool:
    network = model_class(config)
    # A model without SDPA support has something beyond plain attention, such as sinks.
    flags = network._supports_attention_backend and network._supports_flash_attn and network._supports_sdpa
    return flags and has_plain_layers(config) and config.get_text_config() is config


def _flash3_takes(config: Any) -> bool:
    """It has no deterministic backward pass for wider heads, and few kernels for keys and values of unequal width."""
    width = head_size(config)
    return width % 8 == 0 and width <= 192 and getattr(config, "v_head_dim", width) == width


def _cudnn(*arguments: Any, **options: Any) -> tuple[Tensor, None]:
    with sdpa_kernel(CUDNN_FIRST, set_priority=True):
        return _sdpa(*arguments, **options)


def _sdpa(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, documents: Documents | None, **options: Any
) -> tuple[Tensor, None]:
    """Takes (batch, heads, length, width) and returns (batch, length, heads, width), as does `_flash`."""
    options = {"attention_mask": None, "dropout": options.get("dropout", 0.0), "scaling": options.get("scaling")}
    if documents is None:
        return sdpa_attention_forward(module, query, key, value, **options)
    if not torch.compiler.is_compiling():
        return _sdpa_per_document(module, query, key, value, documents, options), None
    if not options["dropout"] and _varlen_takes(query, value):
        return _varlen(query, key, value, documents, options["scaling"]), None
    options["attention_mask"] = (documents.numbers[:, None, :, None] == documents.numbers[:, None, None, :]).tril()
    return sdpa_attention_forward(module, query, key, value, **options)


def _varlen_takes(query: Tensor, value: Tensor) -> bool:
    """Some GPUs have no backward pass for wider heads."""
    width = query.shape[-1]
    has_kernel = width % 8 == 0 and width <= 192 and value.shape[-1] == width
    return has_kernel and query.dtype in (torch.float16, torch.bfloat16) and _runs_flash_kernels(query.device)


@torch.compiler.assume_constant_result
def _runs_flash_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def _varlen(query: Tensor, key: Tensor, value: Tensor, documents: Documents, scale: float | None) -> Tensor:
    """torch's copy of flash-attn 2, whose backward pass obeys the deterministic flag."""
    rows, heads, length, width = query.shape
    options: dict[str, Any]
    if "scale" in VARLEN_PARAMETERS:
        options = {"scale": scale, "window_size": (-1, 0)}
    else:  # torch 2.10
        options, query = {"is_causal": True}, query if scale is None else query * (scale * width**0.5)
    if "enable_gqa" in VARLEN_PARAMETERS:
        options["enable_gqa"] = True
    else:
        key, value = (tensor.repeat_interleave(heads // tensor.shape[1], dim=1) for tensor in (key, value))
    query, key, value = (_token_major(tensor).contiguous() for tensor in (query, key, value))
    result: Any = varlen_attn(query, key, value, documents.boundaries, documents.boundaries, length, length, **options)
    return result.unflatten(0, (rows, length))


@torch.compiler.disable
def _sdpa_per_document(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, documents: Documents, options: dict[str, Any]
) -> Tensor:
    parts = [_token_major(tensor).split(documents.lengths) for tensor in (query, key, value)]
    outputs = [
        sdpa_attention_forward(module, *(tensor.transpose(0, 1)[None] for tensor in document), **options)[0][0]
        for document in zip(*parts, strict=True)
    ]
    return torch.cat(outputs).unflatten(0, (len(query), -1))


def _flash(
    backend: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *_: Any,
    documents: Documents | None,
    **options: Any,
) -> tuple[Tensor, None]:
    window, dropout = options.get("sliding_window"), options.get("dropout", 0.0)
    options = {
        "softmax_scale": options.get("scaling"),
        "causal": True,
        "window_size": (window - 1, 0) if window else (-1, -1),
        "softcap": options.get("softcap") or 0.0,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    if dropout:  # flash-attn 3 has no such argument
        options["dropout_p"] = dropout
    query, key = query.to(value.dtype), key.to(value.dtype)  # some rotary embeddings leave them in fp32
    if documents is None:
        rows = (tensor.transpose(1, 2) for tensor in (query, key, value))
        return _flash_library(backend).flash_attn_func(*rows, **options), None
    # The kernels need only an upper limit of the lengths.
    bounds, longest = documents.boundaries, query.shape[2] if torch.compiler.is_compiling() else max(documents.lengths)
    tokens = (_token_major(tensor) for tensor in (query, key, value))
    both = bounds, bounds.view(-1)  # the compiler would break the graph at the same tensor given twice
    result = _flash_library(backend).flash_attn_varlen_func(*tokens, *both, longest, longest, **options)
    return result.unflatten(0, (len(query), -1)), None


def _flash_library(backend: str) -> Any:
    """With plain import statements, which torch.compile can follow."""
    if backend == "flash3":
        import flash_attn_interface

        return flash_attn_interface
    import flash_attn

    return flash_attn


def _token_major(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).flatten(0, 1)


for _backend, _attend in {"sdpa": _sdpa, "cudnn": _cudnn}.items():
    AttentionInterface.register(MASK_FREE_NAMES[_backend], sharing_prompts(splittable(_attend)))
for _backend in ("flash", "flash3"):
    AttentionInterface.register(MASK_FREE_NAMES[_backend], sharing_prompts(splittable(partial(_flash, _backend))))
