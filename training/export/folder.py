"""Writes trained weights as a folder that transformers or peft loads."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_model as save_safetensors
from torch import nn
from transformers import AutoTokenizer, GenerationConfig
from transformers.utils.logging import disable_progress_bar

from training.errors import UserError
from training.model.build import user_arguments
from training.model.config import includes_eos, is_user_model, stored_values
from training.model.on_disk import large_tensors_on_disk
from training.model.vocabulary import read_vocabulary
from training.settings.resolved import EngineSpec
from training.store.files import write_json
from training.unsharded.model import Weights, blank_model, restore
from training.user_files import UserFiles


def export_model(spec: EngineSpec, weights: Weights, out: Path, *, merge_adapter: bool) -> None:
    """Writes the model and its tokenizer. An adapter is merged into the unquantized base."""
    if merge_adapter and spec.peft and spec.peft.method != "lora":
        raise UserError(f"peft.method: only lora can be merged into its base, not {spec.peft.method}")
    dtype = next(tensor.dtype for tensor in weights.values() if tensor.is_floating_point())
    unquantized = spec.model_copy(update={"model": spec.model.model_copy(update={"quantization": None})})
    out.mkdir(parents=True, exist_ok=True)
    disable_progress_bar()
    model = blank_model(unquantized, "bf16-true" if dtype == torch.bfloat16 else "fp32", out.parent)
    with large_tensors_on_disk(out.parent):
        restore(weights, model)
        if is_user_model(spec):
            _export_user_model(spec, model, out)
        elif spec.peft and not merge_adapter:
            _export_adapter(spec, model, out)
        else:
            _export_whole_model(spec, model.merge_and_unload() if spec.peft else model, out)
    tokenizer = AutoTokenizer.from_pretrained(spec.tokenizer)
    tokenizer.init_kwargs.pop("local_files_only", None)  # else the file would tell whether this process was offline
    tokenizer.save_pretrained(out)


def _export_whole_model(spec: EngineSpec, model: Any, out: Path) -> None:
    if spec.pretrained and Path(spec.pretrained, "generation_config.json").is_file():
        generation = GenerationConfig.from_pretrained(spec.pretrained)
        if includes_eos(generation.eos_token_id, read_vocabulary(spec.tokenizer).eos):
            model.generation_config = generation
    model.save_pretrained(out)


def _export_adapter(spec: EngineSpec, model: Any, out: Path) -> None:
    base = spec.model.pretrained or spec.pretrained
    config = model.peft_config["default"]
    config.base_model_name_or_path, config.revision = base, spec.model.revision
    model.get_base_model().config._name_or_path = base or ""
    rows = model.config.get_text_config().vocab_size
    has_grown = spec.pretrained is not None and rows != stored_values(spec.pretrained).get("vocab_size", rows)
    model.save_pretrained(out, save_embedding_layers=has_grown)


def _export_user_model(spec: EngineSpec, model: nn.Module, out: Path) -> None:
    file, _, name = str(spec.model.architecture).rpartition(":")
    copies = UserFiles(file).copies()
    for place, content in copies.items():
        (out / place).parent.mkdir(parents=True, exist_ok=True)
        (out / place).write_bytes(content)
    write_json(out / "model.json", {"class": f"{next(iter(copies))}:{name}", "arguments": user_arguments(spec)})
    save_safetensors(model, str(out / "model.safetensors"))


def weights_digest(weights: Weights) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        tensor = weights[name]
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
