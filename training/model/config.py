"""From the `model` settings to a transformers config."""

import copy
import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from training.data.tokenizing.vocabulary import read_vocabulary
from training.errors import UserError
from training.settings.resolved import EngineSpec

# Configs accept these and fold them into `rope_parameters`.
ROPE_SHORTHANDS = ("rope_theta", "partial_rotary_factor")
BALANCING_KEYS, BALANCING_WEIGHT = ("router_aux_loss_coef", "aux_loss_coef"), 0.01


def is_user_model(spec: EngineSpec) -> bool:
    return spec.model.user_file() is not None


def unquantized(spec: EngineSpec) -> EngineSpec:
    return spec.model_copy(update={"model": spec.model.model_copy(update={"quantization": None})})


def model_class(config: PreTrainedConfig) -> Any:
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def build_config(spec: EngineSpec) -> PreTrainedConfig:
    """The config of the model as it is trained. A pretrained model's embedding may have to grow to match it."""
    vocabulary = read_vocabulary(spec.tokenizer)
    settings: dict[str, Any] = dict(spec.model.settings)
    rows = settings.pop("vocab_size", vocabulary.size)
    values: dict[str, Any] = stored_values(spec.pretrained) if spec.pretrained else vocabulary.special_ids()
    if spec.pretrained and not includes_eos(values.get("eos_token_id"), vocabulary.eos):  # it had another tokenizer
        values |= vocabulary.special_ids()
    config_class = _config_class(str(values.pop("model_type", spec.model.architecture)), spec)
    _refuse_unknown_keys(settings, config_class)
    if isinstance(values.get("rope_parameters"), dict):
        values["rope_parameters"] |= {key: settings[key] for key in ROPE_SHORTHANDS if key in settings}
        for key in {"rope_scaling", "rope_parameters"} & settings.keys():
            settings["rope_parameters"] = _rescaled(values["rope_parameters"], settings.pop(key))
    try:
        config = config_class(**values | settings)
    except Exception as error:  # configs validate with exception classes of their own
        raise UserError(f"model.settings: {' '.join(str(error).split())}") from error

    text = config.get_text_config()
    if not spec.pretrained or padded_rows(rows, 1) > text.vocab_size:
        text.vocab_size = padded_rows(rows, spec.model.pad_vocabulary_to)
    if spec.model.sliding_window and spec.model.sliding_window < spec.sequence_length:
        _set_sliding_window(text, spec.model.sliding_window)
    if spec.model.balance_experts and not spec.peft and count_experts(text) > 1:
        _switch_balancing_on(text, settings)
    return config


def _rescaled(stored: dict[str, Any], given: dict[str, Any] | None) -> dict[str, Any]:
    """Another scaling, on the base's own theta. Some models have parameters for each kind of layer."""
    given = copy.deepcopy(given) or {"rope_type": "default"}
    if stored and all(isinstance(each, dict) for each in stored.values()):
        by_layer = given if given.keys() <= stored.keys() else {"full_attention": given}
        return stored | {kind: _rescaled(stored[kind], each) for kind, each in by_layer.items()}
    return {key: stored[key] for key in ROPE_SHORTHANDS if key in stored} | given


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def count_experts(config: Any) -> int:
    keys = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
    counts = (getattr(config, key, None) for key in keys)
    return max((count for count in counts if isinstance(count, int)), default=0)


def balancing_key(config: Any) -> str | None:
    """The setting with the weight of the balancing loss, if transformers has one for this architecture."""
    keys = BALANCING_KEYS if hasattr(config, "output_router_logits") else ()
    return next((key for key in keys if hasattr(config, key)), None)


def _switch_balancing_on(config: Any, settings: dict[str, Any]) -> None:
    if (key := balancing_key(config)) and "output_router_logits" not in settings:
        config.output_router_logits = True
        if key not in settings and not getattr(config, key):
            setattr(config, key, BALANCING_WEIGHT)


def includes_eos(eos_ids: int | list[int] | None, eos: int | None) -> bool:
    return eos in eos_ids if isinstance(eos_ids, list) else eos == eos_ids


def stored_values(folder: str) -> dict[str, Any]:
    if not Path(folder, "config.json").is_file():
        raise UserError(f"model.pretrained: {folder} has no config.json, so it is not a transformers model")
    return PreTrainedConfig.get_config_dict(folder)[0]


def padded_rows(rows: Any, multiple: int) -> int:
    if not isinstance(rows, int) or rows < 1:
        raise UserError(f"model.settings.vocab_size: must be a positive whole number, not {rows!r}")
    return -(-rows // multiple) * multiple


def suggestion(word: str, known: Iterable[str]) -> str:
    matches = difflib.get_close_matches(word, sorted(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def _config_class(model_type: str, spec: EngineSpec) -> Any:
    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        key = "model.pretrained" if spec.pretrained else "model.architecture"
        hint = suggestion(model_type, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
        raise UserError(f"{key}: transformers has no causal language model of type {model_type}.{hint}")
    return CONFIG_MAPPING[model_type]


def _refuse_unknown_keys(settings: dict[str, Any], config_class: Any) -> None:
    """A config would store a mistyped key without a word, and build the default model."""
    if not settings:
        return
    default = config_class()
    known = {*default.to_dict(), *default.attribute_map}
    if "rope_parameters" in known:
        known |= {*ROPE_SHORTHANDS, "rope_scaling"}
    for key in settings:
        if key not in known:
            raise UserError(f"model.settings.{key}: {default.model_type} has no such setting.{suggestion(key, known)}")


def _set_sliding_window(config: PreTrainedConfig, window: int) -> None:
    if not hasattr(type(config)(), "sliding_window"):
        raise UserError(f"model.sliding_window: {config.model_type} has no sliding-window attention")
    config.sliding_window = window
    if hasattr(config, "use_sliding_window"):
        config.use_sliding_window = True
    # A model that alternates between local and global blocks keeps its pattern.
    if set(getattr(config, "layer_types", None) or []) == {"full_attention"}:
        config.layer_types = ["sliding_attention"] * len(config.layer_types)
