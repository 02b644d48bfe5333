"""A model outside training, in one process without a process group: describe, load, evaluate, export."""

import shutil
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from safetensors.torch import save_model as save_safetensors
from torch import Tensor, nn
from transformers import AutoTokenizer, GenerationConfig
from transformers.utils.logging import disable_progress_bar

from training.data.loading.samples import MicroBatch
from training.engine.spec import EngineSpec
from training.errors import UserError
from training.model.attention import supported_backends
from training.model.build import CPU, build_model, build_skeleton, materialize, user_arguments
from training.model.checks import check_model
from training.model.config import build_config, includes_eos, is_user_model, stored_values
from training.model.inputs import to_device
from training.model.loss_kernels import LogitTransform
from training.model.objective import Objective
from training.model.precision import COMPUTE_DTYPE, cast
from training.model.structure import count_parameters, saved_weights, trainable
from training.model.vocabulary import read_vocabulary
from training.optim.choices import check_optimizer, state_bytes
from training.store.files import write_json

_probed_heads: WeakKeyDictionary[nn.Module, LogitTransform | None] = WeakKeyDictionary()


def describe_model(spec: EngineSpec) -> dict[str, int]:
    """Sizes, without allocating a weight. Raises a UserError if the model cannot be trained as set."""
    model = build_skeleton(spec, "fp32" if spec.train.precision == "auto" else spec.train.precision)
    check_model(spec, model)
    check_optimizer(spec.optimizer)
    trained = trainable(model).values()
    weights_bytes = sum(tensor.nbytes for tensor in saved_weights(model).values())
    rows = user_arguments(spec)["vocab_size"] if is_user_model(spec) else model.config.get_text_config().vocab_size
    return {
        "embedding_rows": rows,
        "parameters": count_parameters(model),
        "trainable": sum(parameter.numel() for parameter in trained),
        "weights_bytes": weights_bytes,
        "checkpoint_bytes": weights_bytes + sum(state_bytes(spec.optimizer, parameter) for parameter in trained),
    }


def load_model(spec: EngineSpec, weights: dict[str, Tensor], device: torch.device, precision: str) -> nn.Module:
    """The model in eval mode, with its parameters in the dtype that training computes in."""
    model = _restore(spec, weights, precision, device)
    if spec.model.quantization:
        cast(trainable(model).values(), COMPUTE_DTYPE[precision])
        return model.eval()
    cast(model.parameters(), COMPUTE_DTYPE[precision])
    return model.to(device).eval()


@torch.no_grad()
def loss_sum(model: nn.Module, batch: MicroBatch, precision: str) -> float:
    """The loss summed over the batch's supervised tokens, for a model that `load_model` gave in this precision."""
    parameter = next(parameter for parameter in model.parameters() if parameter.is_floating_point())
    if parameter.dtype != COMPUTE_DTYPE[precision]:
        raise ValueError(f"the model was loaded in {parameter.dtype}, not for {precision}")
    objective = Objective(model)
    if model not in _probed_heads:
        objective.fuse_head(parameter.device)
        _probed_heads[model] = objective.transform
    objective.transform = _probed_heads[model]
    return objective(to_device(batch, parameter.device))[1].item()


def export_model(spec: EngineSpec, weights: dict[str, Tensor], out: Path, *, merge_adapter: bool) -> None:
    """Writes the model and its tokenizer. An adapter is merged into the unquantized base."""
    if merge_adapter and spec.peft and spec.peft.method != "lora":
        raise UserError(f"peft.method: only lora can be merged into its base, not {spec.peft.method}")
    dtype = next(tensor.dtype for tensor in weights.values() if tensor.is_floating_point())
    unquantized = spec.model_copy(update={"model": spec.model.model_copy(update={"quantization": None})})
    model = _restore(unquantized, weights, "bf16-true" if dtype == torch.bfloat16 else "fp32", CPU)
    out.mkdir(parents=True, exist_ok=True)
    disable_progress_bar()
    if is_user_model(spec):
        _export_user_model(spec, model, out)
    elif spec.peft and not merge_adapter:
        _export_adapter(spec, model, out)
    else:
        model = model.merge_and_unload() if spec.peft else model
        if spec.pretrained and Path(spec.pretrained, "generation_config.json").is_file():
            generation = GenerationConfig.from_pretrained(spec.pretrained)
            if includes_eos(generation.eos_token_id, read_vocabulary(spec.tokenizer).eos):
                model.generation_config = generation
        model.save_pretrained(out)
    AutoTokenizer.from_pretrained(spec.tokenizer).save_pretrained(out)


@torch.no_grad()
def _restore(spec: EngineSpec, weights: dict[str, Tensor], precision: str, device: torch.device) -> Any:
    attention = "eager"
    if not is_user_model(spec) and spec.model.attention != "eager" and "sdpa" in supported_backends(build_config(spec)):
        attention = "sdpa"
    model = build_model(spec, precision, attention, device) if spec.peft else build_skeleton(spec, precision, attention)
    targets = saved_weights(model)
    if differing := targets.keys() ^ weights.keys():
        raise UserError(f"model: the checkpoint belongs to another model; only one of the two has {min(differing)}")
    for name, target in targets.items():
        if target.shape != weights[name].shape:
            raise UserError(f"model: {name} is {list(target.shape)}, but {list(weights[name].shape)} in the checkpoint")
        if isinstance(target, nn.Parameter) and target.is_meta:
            materialize(target, weights[name])
        else:
            target.copy_(weights[name])
    return model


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
    shutil.copyfile(file, out / Path(file).name)
    write_json(out / "model.json", {"class": f"{Path(file).name}:{name}", "arguments": user_arguments(spec)})
    save_safetensors(model, str(out / "model.safetensors"))
