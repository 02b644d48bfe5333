"""Causal attention without a mask, through SDPA or flash-attn.

transformers' own paths build an L x L mask for packed documents, and wait for the device to learn whether they need
one. These take the documents' lengths from the host instead. Models that need a mask stay on transformers' paths.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from training.model.config import model_class
from training.model.inputs import Documents

# transformers treats any name that contains "flash" as one of its own.
MASK_FREE_NAMES = {"sdpa": "samerun_sdpa", "flash": "samerun_varlen"}
PLAIN_LAYERS = {"full_attention", "sliding_attention"}


def supported_backends(config: Any) -> list[str]:
    """The attention backends that compute this model correctly, fastest first."""
    has_soft_cap = getattr(config.get_text_config(), "attn_logit_softcapping", None) is not None
    supported = {
        "flash": _works_without_mask(config),
        "sdpa": model_class(config)._supports_sdpa and not has_soft_cap,
        "eager": True,
    }
    return [name for name, works in supported.items() if works]


def stock_implementation(backend: str) -> str:
    """What a model is built with, before `use_mask_free_attention`."""
    return "eager" if backend == "flash" else backend


def use_mask_free_attention(config: Any, backend: str, sequence_length: int) -> None:
    window = getattr(config.get_text_config(), "sliding_window", None) or sequence_length
    if backend == "flash" or (backend == "sdpa" and _works_without_mask(config) and window >= sequence_length):
        config._attn_implementation = MASK_FREE_NAMES[backend]


def is_mask_free(config: Any) -> bool:
    return config._attn_implementation in MASK_FREE_NAMES.values()


def has_plain_layers(config: Any) -> bool:
    layer_types = getattr(config.get_text_config(), "layer_types", None) or []
    return set(layer_types) <= PLAIN_LAYERS


def _works_without_mask(config: Any) -> bool:
    network = model_class(config)
    # A model without SDPA support has something beyond plain attention, such as sinks.
    flags = network._supports_attention_backend and network._supports_flash_attn and network._supports_sdpa
    return flags and has_plain_layers(config) and config.get_text_config() is config


def _sdpa(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, documents: Documents | None, **options: Any
) -> tuple[Tensor, None]:
    """Takes (batch, heads, length, width) and returns (batch, length, heads, width), as does `_flash`."""
    options = {"attention_mask": None, "dropout": options.get("dropout", 0.0), "scaling": options.get("scaling")}
    if documents is None:
        return sdpa_attention_forward(module, query, key, value, **options)
    return _sdpa_per_document(module, query, key, value, documents, options), None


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
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, documents: Documents | None, **options: Any
) -> tuple[Tensor, None]:
    from flash_attn import flash_attn_func

    window = options.get("sliding_window")
    options = {
        "dropout_p": options.get("dropout", 0.0),
        "softmax_scale": options.get("scaling"),
        "causal": True,
        "window_size": (window - 1, 0) if window else (-1, -1),
        "softcap": options.get("softcap") or 0.0,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    query, key = query.to(value.dtype), key.to(value.dtype)  # some rotary embeddings leave them in fp32
    if documents is None:
        return flash_attn_func(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), **options), None
    return _flash_per_document(query, key, value, documents, options), None


@torch.compiler.disable
def _flash_per_document(
    query: Tensor, key: Tensor, value: Tensor, documents: Documents, options: dict[str, Any]
) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    bounds, longest = documents.boundaries, max(documents.lengths)
    tokens = (_token_major(tensor) for tensor in (query, key, value))
    return flash_attn_varlen_func(*tokens, bounds, bounds, longest, longest, **options).unflatten(0, (len(query), -1))


def _token_major(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).flatten(0, 1)


AttentionInterface.register(MASK_FREE_NAMES["sdpa"], _sdpa)
AttentionInterface.register(MASK_FREE_NAMES["flash"], _flash)
