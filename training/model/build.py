"""Builds a plain, unsharded model: with its initial weights, or as a skeleton without any."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_model as load_safetensors
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import GenerationConfig
from transformers.utils.logging import disable_progress_bar

from training.data.tokenizing.vocabulary import new_token_ids, read_vocabulary
from training.errors import UserError
from training.fingerprint import fingerprint
from training.model.adapters import add_adapter, quantization_config
from training.model.config import build_config, is_user_model, model_class, padded_rows, stored_values
from training.model.experts import allow_experts_of_any_size
from training.model.mup import rescale_initial_weights
from training.model.new_tokens import add_shifts
from training.model.precision import COMPUTE_DTYPE, cast, stored_dtype
from training.model.structure import blocks_of, trainable
from training.settings.resolved import EngineSpec
from training.settings.user_code import load_definition
from training.store.model_files import weight_files

CPU = torch.device("cpu")


def build_model(spec: EngineSpec, precision: str, attention: str = "eager", device: torch.device = CPU) -> Any:
    """The model before its first step. It is on the CPU, unless it is quantized: that happens on `device`."""
    with _seeded(spec.seed, "model"):
        if is_user_model(spec):
            model = _user_model(spec)
            if spec.pretrained:
                load_safetensors(model, Path(spec.pretrained, "model.safetensors"), backend="pread")
        elif spec.pretrained:
            model = _pretrained_model(spec, precision, attention, device)
        else:
            model = _new_model(spec, attention)
            if spec.model.mup:
                rescale_initial_weights(model, spec)
    return _prepare(model, spec, precision)


def build_skeleton(spec: EngineSpec, precision: str, attention: str = "eager") -> Any:
    """The same model, never quantized, with parameters on the meta device. Buffers are real, so none is left unset."""
    with _seeded(spec.seed, "model"), register_module_parameter_registration_hook(_to_meta):
        return _prepare(_user_model(spec) if is_user_model(spec) else _new_model(spec, attention), spec, precision)


def materialize(skeleton: nn.Module, value_of: Callable[[str, nn.Parameter], Tensor]) -> None:
    """Replaces each parameter that has no values yet. Tied parameters stay tied."""
    filled = {
        parameter: nn.Parameter(value_of(name, parameter), parameter.requires_grad)
        for name, parameter in skeleton.named_parameters()
        if parameter.is_meta
    }
    for module in skeleton.modules():
        module._parameters.update({name: filled[old] for name, old in module._parameters.items() if old in filled})


def derive_seed(*parts: int | str) -> int:
    return int(fingerprint(*parts)[:15], 16)


def user_arguments(spec: EngineSpec) -> dict[str, Any]:
    rows = spec.model.settings.get("vocab_size", read_vocabulary(spec.tokenizer).size)
    return spec.model.settings | {"vocab_size": padded_rows(rows, spec.model.pad_vocabulary_to)}


def embedding_rows(spec: EngineSpec, model: Any) -> int:
    return user_arguments(spec)["vocab_size"] if is_user_model(spec) else model.config.get_text_config().vocab_size


def _user_model(spec: EngineSpec) -> nn.Module:
    network = load_definition(str(spec.model.architecture), "model.architecture")
    if not (isinstance(network, type) and issubclass(network, nn.Module)):
        raise UserError(f"model.architecture: {spec.model.architecture} is not a subclass of torch.nn.Module")
    try:
        return network(**user_arguments(spec))
    except TypeError as error:
        raise UserError(f"model.settings: your class is called with `vocab_size` and these keys: {error}") from error


def _new_model(spec: EngineSpec, attention: str) -> nn.Module:
    config = build_config(spec)
    try:
        return model_class(config)._from_config(config, dtype=torch.float32, attn_implementation=attention)
    except (ValueError, AssertionError, KeyError, ZeroDivisionError) as error:
        raise UserError(f"model.settings: {config.model_type} cannot be built with these values: {error}") from error


def _pretrained_model(spec: EngineSpec, precision: str, attention: str, device: torch.device) -> nn.Module:
    config = build_config(spec)
    rows = config.get_text_config().vocab_size
    stored_config = copy.deepcopy(config)
    stored_rows = type(config)(**stored_values(str(spec.pretrained))).get_text_config().vocab_size
    stored_config.get_text_config().vocab_size = stored_rows
    options: dict[str, Any] = {"dtype": _base_dtype(spec, precision), "attn_implementation": attention}
    if spec.model.quantization:
        options["quantization_config"] = quantization_config(spec.model.quantization, COMPUTE_DTYPE[precision])
        options["device_map"] = {"": device}
    disable_progress_bar()
    folder = Path(str(spec.pretrained))
    if (folder / "generation_config.json").exists():
        options["generation_config"] = GenerationConfig.from_pretrained(folder)
    with ExitStack() as files:
        # Given the folder, transformers would map its files, and keep every page of them that it has read.
        opened = [files.enter_context(safe_open(file, "pt", backend="pread")) for file in weight_files(folder)]
        options["state_dict"] = {name: file.get_slice(name) for file in opened for name in file.keys()} or None  # noqa: SIM118
        model, found = model_class(config).from_pretrained(
            None if opened else folder,
            config=stored_config,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    _require_all_weights(found)
    for module in model.modules():
        # On such a CPU, bitsandbytes would repack a 4-bit layer at its first evaluation, and lose its backward pass.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    if rows > stored_rows:
        _grow_embeddings(model, stored_rows, rows)
    return model


def _require_all_weights(found: dict[str, Any]) -> None:
    """transformers fills in random numbers for what it does not find."""
    if mismatched := sorted(found["mismatched_keys"]):
        name, stored, wanted = mismatched[0]
        raise UserError(
            f"model.pretrained: its {name} is {list(stored)}, and the config and model.settings make it {list(wanted)}"
        )
    if missing := sorted(found["missing_keys"]):
        other = f" They have {min(found['unexpected_keys'])} instead." if found["unexpected_keys"] else ""
        raise UserError(
            f"model.pretrained: its files lack {len(missing)} of the model's weights, such as {', '.join(missing[:3])}."
            f"{other} Save it with `save_pretrained`, without any wrapper such as torch.compile's or DDP's"
        )


@torch.no_grad()
def _grow_embeddings(model: Any, old_rows: int, rows: int) -> None:
    """New rows lie close to the mean of the old ones, so that new tokens take little probability from the others."""
    model.resize_token_embeddings(rows, mean_resizing=False)
    for table in nn.ModuleList([model.get_input_embeddings(), model.get_output_embeddings()]).parameters():
        old = table[:old_rows].cpu().float().numpy()  # numpy's sums do not depend on the number of threads
        noise = torch.randn(table[old_rows:].shape) * 0.1 * float(old.std())
        table[old_rows:] = (torch.as_tensor(old.mean(axis=0)) + noise).to(table)


def _prepare(model: Any, spec: EngineSpec, precision: str) -> Any:
    """Applies dtypes, freezing and the adapter."""
    allow_experts_of_any_size(model, COMPUTE_DTYPE[precision])
    if not getattr(model, "is_quantized", False):
        cast(model.parameters(), _base_dtype(spec, precision))
    for module in model.modules():
        if "dynamic" in str(getattr(module, "rope_type", "")):
            module.register_forward_pre_hook(_reset_rotary)
    blocks = blocks_of(model)
    if spec.model.freeze_layers > len(blocks):
        raise UserError(f"model.freeze_layers: is {spec.model.freeze_layers}, but the model has {len(blocks)} blocks")
    for block in blocks[: spec.model.freeze_layers]:
        block.requires_grad_(False)
    if spec.peft:
        with _seeded(spec.seed, "adapter"):
            model = add_adapter(model, spec.peft)
        if ids := new_token_ids(spec):
            add_shifts(model, ids)
        cast(trainable(model).values(), stored_dtype(precision))
    return model


def _reset_rotary(rotary: Any, _: Any) -> None:
    """A dynamic rotary embedding keeps the frequencies of the longest batch so far, which no checkpoint holds."""
    for name, original in list(rotary.named_buffers(recurse=False, remove_duplicate=False)):
        if name.endswith("original_inv_freq"):
            kind_of_layer = name.removesuffix("original_inv_freq")
            setattr(rotary, f"{kind_of_layer}inv_freq", original)
            setattr(rotary, f"{kind_of_layer}max_seq_len_cached", rotary.original_max_seq_len)


def _base_dtype(spec: EngineSpec, precision: str) -> torch.dtype:
    # The base under an adapter is neither updated nor saved, so it needs no fp32 copy.
    return COMPUTE_DTYPE[precision] if spec.peft else stored_dtype(precision)


@contextmanager
def _seeded(*parts: int | str) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed(*parts))
        yield


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)
