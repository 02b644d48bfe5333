"""Writes trained weights as a folder that transformers or peft loads."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_model as save_safetensors
from torch import nn
from transformers import GenerationConfig
from transformers.utils.logging import disable_progress_bar

from training.data.tokenizing.vocabulary import new_token_ids, read_vocabulary
from training.errors import UserError
from training.evaluation.unsharded.model import Weights, blank_model, restore
from training.model.build import build_model, user_arguments
from training.model.config import is_user_model, stored_values, unquantized
from training.model.experts import suits_grouped_product
from training.model.new_tokens import fold_shifts
from training.model.on_disk import large_tensors_on_disk
from training.model.speech import stop_ids, stop_ids_of_base, tokenizer_as_trained
from training.settings.resolved import EngineSpec
from training.settings.user_files import UserFiles
from training.store.files import read_json, write_json
from training.store.model_files import OWN_BASE
from training.store.run.spec import WHOLE_MODEL


def export_model(spec: EngineSpec, weights: Weights, out: Path, *, merge_adapter: bool) -> None:
    """Writes the model and its tokenizer. An adapter is merged into the unquantized base."""
    if merge_adapter and spec.peft and spec.peft.method != "lora":
        raise UserError(f"peft.method: only lora can be merged into its base, not {spec.peft.method}")
    dtype = next(tensor.dtype for tensor in weights.values() if tensor.is_floating_point())
    out.mkdir(parents=True, exist_ok=True)
    disable_progress_bar()
    model = blank_model(unquantized(spec), "bf16-true" if dtype == torch.bfloat16 else "fp32", out.parent)
    with large_tensors_on_disk(out.parent):
        restore(weights, model)
        if is_user_model(spec):
            _export_user_model(spec, model, out)
        elif spec.peft and not merge_adapter:
            _export_adapter(unquantized(spec), model, out)
        else:
            _export_whole_model(spec, _merged(model) if spec.peft else model, out)
    tokenizer = tokenizer_as_trained(spec)
    tokenizer.init_kwargs.pop("local_files_only", None)  # else the file would tell whether this process was offline
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.init_kwargs["padding_side"] = tokenizer.padding_side = "left"  # a batch is continued on the right
    tokenizer.save_pretrained(out)


def _merged(model: Any) -> Any:
    """An adapter on one of two tied tables has made them differ."""
    fold_shifts(model, into=model)
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    embedding, head = (getattr(layer, "base_layer", layer) for layer in layers)
    if head.weight is embedding.weight and (embedding, head) != layers:
        head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model.merge_and_unload()


def _export_whole_model(spec: EngineSpec, model: Any, out: Path) -> None:
    stops, vocabulary = stop_ids(spec), read_vocabulary(spec.tokenizer)
    if vocabulary.eos in stop_ids_of_base(spec) and Path(str(spec.pretrained), "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(spec.pretrained)
    generation = model.generation_config
    generation.eos_token_id = stops if stops[1:] else stops[0]
    generation.pad_token_id = vocabulary.eos if vocabulary.pad is None else vocabulary.pad
    if getattr(config := model.config.get_text_config(), "output_router_logits", False):
        config.output_router_logits = False  # `generate` would fail at the balancing loss
    model.save_pretrained(out)
    if not suits_grouped_product(model, model.dtype):  # transformers reads this key, but never writes it
        write_json(out / "config.json", read_json(out / "config.json") | {"experts_implementation": "eager"})


def _export_adapter(spec: EngineSpec, model: Any, out: Path) -> None:
    """peft's files cannot say that the base has other settings, rows or stop tokens. Such a base goes along."""
    name, revision = spec.model.pretrained, spec.model.revision
    if _changes_its_base(spec, model):
        name, revision = OWN_BASE, None
        base = build_model(spec.model_copy(update={"peft": None}), "fp32")
        fold_shifts(model, into=base)
        stored = stored_values(spec.pretrained) if spec.pretrained else {}
        dtype = getattr(torch, stored.get("dtype") or stored.get("torch_dtype") or "float32")
        _export_whole_model(spec, base.to(dtype), out / OWN_BASE)
    config = model.peft_config["default"]
    config.base_model_name_or_path, config.revision = name, revision
    model.get_base_model().config._name_or_path = name
    model.save_pretrained(out, save_embedding_layers=False)


def _changes_its_base(spec: EngineSpec, model: Any) -> bool:
    if not spec.pretrained or Path(spec.pretrained).name.startswith(WHOLE_MODEL):
        return True
    rows = model.config.get_text_config().vocab_size
    has_other_rows = new_token_ids(spec) or rows != stored_values(spec.pretrained).get("vocab_size", rows)
    has_other_stops = set(stop_ids(spec)) - set(stop_ids_of_base(spec))
    return bool(spec.model.settings or spec.model.sliding_window or has_other_rows or has_other_stops)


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
