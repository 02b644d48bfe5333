"""peft's adapters and bitsandbytes' quantization: the two optional packages of fine-tuning."""

import importlib.util
from typing import Any

import torch

from training.errors import UserError
from training.model.config import suggestion
from training.model.structure import blocks_of
from training.settings.model import Peft


def require(package: str, key: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise UserError(f"{key}: needs the package {package}: pip install {package}")


def add_adapter(model: Any, settings: Peft) -> Any:
    require("peft", "peft")
    import peft

    if settings.method == "lora":
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=settings.rank,
            lora_alpha=settings.alpha,
            lora_dropout=settings.dropout,
            target_modules=_lora_targets(model, settings.targets),
            fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),
        )
    else:
        if settings.layers > (blocks := len(blocks_of(model))):
            raise UserError(f"peft.layers: is {settings.layers}, but the model has only {blocks} blocks")
        config = peft.AdaptionPromptConfig(
            task_type="CAUSAL_LM", adapter_len=settings.prompt_length, adapter_layers=settings.layers
        )
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        raise UserError(f"peft.{'targets' if settings.method == 'lora' else 'method'}: {error}") from error


def _lora_targets(model: Any, targets: list[str] | None) -> list[str] | str | None:
    if targets == ["all-linear"]:
        return "all-linear"
    # peft is content if one target matches, and would pass over a mistyped second one.
    layers = [name for name, module in model.named_modules() if getattr(module, "weight", None) is not None]
    for target in targets or []:
        if not any(f".{layer}".endswith(f".{target}") for layer in layers):
            known = sorted({layer.rpartition(".")[2] for layer in layers})
            raise UserError(
                f"peft.targets: the model has no layer {target}.{suggestion(target, known)} It has: {', '.join(known)}"
            )
    return targets


def quantization_config(bits: str, compute_dtype: torch.dtype) -> Any:
    require("bitsandbytes", "model.quantization")
    from transformers import BitsAndBytesConfig

    if bits == "8bit":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=compute_dtype)
