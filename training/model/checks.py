"""Mistakes that only show once the model is built."""

import inspect
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from training.errors import UserError
from training.model.adapters import require
from training.model.attention import has_plain_layers, has_short_window, supported_backends
from training.model.build import build_skeleton
from training.model.config import is_user_model
from training.model.fp8 import check_fp8
from training.model.structure import blocks_of, trainable
from training.settings.resolved import EngineSpec

TWO_DOCUMENTS = [[0, 1, 0, 1]]  # as position ids


def check_model(spec: EngineSpec, model: Any) -> None:
    if not trainable(model):
        raise UserError("model: no parameter is left to train")
    if spec.model.quantization:
        require("bitsandbytes", "model.quantization")
    for name, parameter in model.named_parameters():
        if parameter.ndim == 0:
            raise UserError(f"model.architecture: {name} is a scalar, which cannot be sharded. Give it the shape (1,)")
    if spec.train.activation_checkpointing and not blocks_of(model):
        raise UserError("train.activation_checkpointing: the model keeps no blocks in an nn.ModuleList")
    if spec.train.fp8:
        check_fp8(model)
    if spec.train.context_parallel > 1 and (obstacle := _obstacle_to_splitting(spec, model)):
        name = Path(spec.model.architecture or "").name if is_user_model(spec) else model.config.model_type
        raise UserError(f"train.context_parallel: {name} cannot be split over ranks, because {obstacle}")
    if is_user_model(spec):
        _check_user_model(spec, model)
    else:
        _check_attention(spec, model.config)
        _check_positions(spec, model)


def _obstacle_to_splitting(spec: EngineSpec, model: Any) -> str | None:
    if is_user_model(spec):
        return "your own class computes its attention"
    config, ranks, attention = model.config, spec.train.context_parallel, spec.model.attention
    if "flash" not in supported_backends(config) or not can_isolate_documents(spec):
        return "its tokens are mixed by more than plain attention, or it ignores position ids"
    if spec.peft and spec.peft.method == "llama_adapter":
        return "Llama-Adapter computes an attention of its own"
    needs_mask = has_short_window(config, spec.sequence_length) or "sdpa" not in supported_backends(config)
    if attention == "eager" or (needs_mask and attention not in ("flash", "flash3")):
        return "eager attention, a sliding window and a soft cap need a mask. Set model.attention to flash"
    if config.num_attention_heads % ranks:
        return f"its {config.num_attention_heads} attention heads are no multiple of {ranks}"
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        return "its rotary embedding depends on the last position that it sees"
    return None


def _check_user_model(spec: EngineSpec, model: nn.Module) -> None:
    if spec.isolate_documents and "position_ids" not in inspect.signature(model.forward).parameters:
        raise UserError(
            "data.isolate_documents: your model's `forward` must take `position_ids` and mask by them. Without that, "
            "examples and conversations need `data.batching: padding`"
        )
    if spec.model.attention != "auto" or spec.model.sliding_window:
        raise UserError("model.attention, model.sliding_window: your own class computes its attention; remove them")


def _check_attention(spec: EngineSpec, config: Any) -> None:
    supported = supported_backends(config)
    if spec.model.attention not in ("auto", *supported):
        raise UserError(
            f"model.attention: {config.model_type} cannot use {spec.model.attention}, only {' or '.join(supported)}"
        )
    if spec.isolate_documents and not can_isolate_documents(spec):
        raise UserError(
            f"data.isolate_documents: {config.model_type} cannot keep packed documents apart. "
            "Turn it off. Examples and conversations then need `data.batching: padding`"
        )
    text = config.get_text_config()
    heads, shared = getattr(text, "num_attention_heads", None), getattr(text, "num_key_value_heads", None)
    if isinstance(heads, int) and isinstance(shared, int) and heads % shared:
        raise UserError(
            f"model.settings.num_key_value_heads: is {shared}, which does not divide num_attention_heads ({heads})"
        )


def _check_positions(spec: EngineSpec, model: Any) -> None:
    config = model.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or spec.sequence_length
    tables = [*(module.weight for module in model.modules() if isinstance(module, nn.Embedding)), *model.buffers()]
    tokens = model.get_input_embeddings().weight
    # Some models reserve two more rows than they have positions.
    has_table = any(table is not tokens and table.ndim == 2 and 0 <= len(table) - positions <= 2 for table in tables)
    if spec.sequence_length > positions and has_table:
        key = config.attribute_map.get("max_position_embeddings", "max_position_embeddings")
        fix = "" if spec.pretrained else f", or raise model.settings.{key}"
        raise UserError(
            f"data.sequence_length: is {spec.sequence_length}, but {config.model_type} has a table of only "
            f"{positions} positions. Shorten it{fix}"
        )


class _FirstBlockReached(Exception):
    pass


def can_isolate_documents(spec: EngineSpec) -> bool:
    """Many transformers models ignore the position ids that mark packed documents."""
    model = build_skeleton(spec.model_copy(update={"peft": None}), "fp32", "eager")
    if not has_plain_layers(model.config) or any(isinstance(module, nn.Conv1d) for module in model.modules()):
        return False  # recurrences and convolutions carry a document into the next
    masks = [value for value in _first_block_inputs(model) if isinstance(value, Tensor) and value.shape[-2:] == (4, 4)]
    return any(mask.ndim == 4 and mask[0, 0, 3, 1] < 0 and mask[0, 0, 3, 2] == 0 for mask in masks)


@torch.no_grad()
def _first_block_inputs(model: Any) -> list[Any]:
    """Runs the skeleton up to its first block, on weights that take no memory."""
    seen: list[Any] = []

    def stop(module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        seen.extend([*arguments, *keywords.values()])
        raise _FirstBlockReached

    zeros = {name: torch.zeros(()).expand(parameter.shape) for name, parameter in model.named_parameters()}
    embedded = torch.zeros(1, 4, model.get_input_embeddings().weight.shape[1])
    inputs = {"inputs_embeds": embedded, "position_ids": torch.tensor(TWO_DOCUMENTS), "use_cache": False}
    blocks_of(model)[0].register_forward_pre_hook(stop, with_kwargs=True)
    with suppress(_FirstBlockReached, TypeError, ValueError):  # a model that refuses these inputs cannot do it
        torch.func.functional_call(model, zeros, (), inputs)
    return seen
