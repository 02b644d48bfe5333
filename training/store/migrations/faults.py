"""Kinds of runs that an earlier release has trained wrongly.

Such a run has the fault's name in its fingerprint, so what that release stored is not taken for it. All others keep
their fingerprints, and so stay finished.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from training.settings.resolved import EngineSpec
from training.settings.run import Settings
from training.store.files import read_checked_json, read_json
from training.store.model_files import has_wrapped_names

CUT_OFF, MERGED, WRAPPED = "cut off", "merged", "wrapped"
WHAT_WAS_WRONG = {
    "rope": "reset the base's rope_theta",
    "new tokens": "left the rows of new tokens frozen under the adapter",
    "unbalanced": "trained the experts without their balancing loss",
    WRAPPED: "loaded none of the base's weights",
    MERGED: "started it from an adapter that was merged into both of two tied tables",
    CUT_OFF: "cut off the examples that are too long",
}
USUAL_THETA = 10_000
_EXPERTS = re.compile(r"(moe_)?(num|n)_(local_|routed_)?experts")
_WITH_EXPERTS = re.compile("moe|mixtral|dbrx|jamba|gpt_oss|qwen3_next|minimax|flex_olmo")


def faults_of(
    settings: Settings, engine: EngineSpec, parent: Settings | None, new_token_ids: Callable[[EngineSpec], list[int]]
) -> list[str]:
    model, data, base = settings.model, settings.data, engine.pretrained
    stored = read_json(Path(base, "config.json"), {}) if base else {}
    merged = parent if settings.origin and settings.origin.load == "weights" else None
    applies = {
        MERGED: merged and _adapts_a_table(merged) and (stored | model.settings).get("tie_word_embeddings", True),
        "rope": _loses_theta(model.settings, stored),
        "new tokens": _has_new_tokens(settings, stored, lambda: new_token_ids(engine)),
        "unbalanced": _is_now_balanced(settings, stored | model.settings),
        WRAPPED: has_wrapped_names(base),
        CUT_OFF: any(data.sources[name].supervised and data.batching != "packing" for name in data.training_sources()),
    }
    return [fault for fault, found in applies.items() if found]


def was_checked_wrongly(settings: Settings, engine: EngineSpec, entry: Path) -> bool:
    """By a release, which left in what was cut off or is seen in training, and counted FLOPs by the weights alone."""
    rows = (read_checked_json(entry / "check.json") or {}).get("sources")
    if not rows or "too_long" in rows[0]:
        return False
    sources = settings.data.sources
    is_miscounted = settings.train.flops and (
        settings.model.user_file() or engine.teacher or engine.sample.has_reference
    )
    seen = (
        max(row.get("also_in_training") or 0, row.get("nearly_in_training") or 0) / row["documents"] for row in rows
    )
    is_cut_off = any(row["truncated"] and sources[row["source"]].supervised for row in rows)
    return bool(
        is_miscounted or is_cut_off or any(0 < share < 1 for share in seen) or has_wrapped_names(engine.pretrained)
    )


def was_exported_wrongly(settings: Settings, engine: EngineSpec) -> bool:
    """By a release: without its template or stop tokens, merged into tied tables, or as an adapter on another base."""
    if engine.is_chat_model or any(source.chosen or "<" in (source.completion or "") for source in engine.taught):
        return True
    if settings.peft and settings.export.merge_adapter:
        return _adapts_a_table(settings)
    model = settings.model
    return bool(settings.peft and (model.settings or model.sliding_window or settings.origin or not model.pretrained))


def _adapts_a_table(settings: Settings) -> bool:
    """The embedding or the output layer."""
    targets = settings.peft.targets or [] if settings.peft else []
    return any(re.search("emb|head|wte|output|word", target) for target in targets)


def _loses_theta(settings: dict[str, Any], stored: dict[str, Any]) -> bool:
    given = settings.get("rope_scaling") or settings.get("rope_parameters")
    if not isinstance(given, dict) or "rope_theta" in given or "rope_theta" in settings or "rope_theta" in stored:
        return False
    return (stored.get("rope_parameters") or {}).get("rope_theta", USUAL_THETA) != USUAL_THETA


def _has_new_tokens(settings: Settings, stored: dict[str, Any], new_ids: Callable[[], list[int]]) -> bool:
    """A tokenizer that is to be trained cannot be asked yet."""
    if settings.peft and stored and (trained := settings.tokenizer and settings.tokenizer.train):
        return trained.vocab_size > stored.get("vocab_size", 0) or stored.get("eos_token_id") != 0
    return bool(new_ids())


def _is_now_balanced(settings: Settings, config: dict[str, Any]) -> bool:
    model = settings.model
    if settings.peft or model.user_file() or not model.balance_experts:
        return False
    if "output_router_logits" in model.settings or config.get("output_router_logits"):
        return False
    counts = [value for key, value in config.items() if _EXPERTS.fullmatch(key) and isinstance(value, int)]
    return max(counts) > 1 if counts else bool(_WITH_EXPERTS.search(model.architecture or config.get("model_type", "")))
