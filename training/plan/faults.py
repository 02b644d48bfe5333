"""Kinds of runs that an earlier release has trained wrongly.

Such a run has the fault's name in its fingerprint, so what that release stored is not taken for it. All others keep
their fingerprints, and so stay finished.
"""

import re
from pathlib import Path
from typing import Any

from training.plan.prepared import Prepared
from training.run.weight_files import has_wrapped_names
from training.store.files import read_json
from training.tokenizing.vocabulary import new_token_ids

CUT_OFF, WRAPPED = "cut off", "wrapped"
WHAT_WAS_WRONG = {
    "rope": "reset the base's rope_theta",
    "new tokens": "left the rows of new tokens frozen under the adapter",
    "unbalanced": "trained the experts without their balancing loss",
    WRAPPED: "loaded none of the base's weights",
    CUT_OFF: "cut off the examples that are too long",
}
USUAL_THETA = 10_000
_EXPERTS = re.compile(r"(moe_)?(num|n)_(local_|routed_)?experts")
_WITH_EXPERTS = re.compile("moe|mixtral|dbrx|jamba|gpt_oss|qwen3_next|minimax|flex_olmo")


def faults_of(run: Prepared) -> list[str]:
    model, data, base = run.settings.model, run.settings.data, run.engine.pretrained
    stored = read_json(Path(base, "config.json"), {}) if base else {}
    applies = {
        "rope": _loses_theta(model.settings, stored),
        "new tokens": _has_new_tokens(run, stored),
        "unbalanced": _is_now_balanced(run, stored | model.settings),
        WRAPPED: has_wrapped_names(base),
        CUT_OFF: any(data.sources[name].supervised and data.batching != "packing" for name in data.training_sources()),
    }
    return [fault for fault, found in applies.items() if found]


def has_examples_to_leave_out(run: Prepared) -> bool:
    """Known only once its tokens are there."""
    from training.batches.corpus import Corpus  # late: other plans do without NumPy
    from training.batches.samples import too_long

    data, sources = run.settings.data, [run.sources[name] for name in run.settings.data.training_sources()]
    if any(source.needs for source in sources):
        return False
    return any(len(too_long(Corpus(source.tokens, data.holdout), data)) for source in sources)


def _loses_theta(settings: dict[str, Any], stored: dict[str, Any]) -> bool:
    given = settings.get("rope_scaling") or settings.get("rope_parameters")
    if not isinstance(given, dict) or "rope_theta" in given or "rope_theta" in settings or "rope_theta" in stored:
        return False
    return (stored.get("rope_parameters") or {}).get("rope_theta", USUAL_THETA) != USUAL_THETA


def _has_new_tokens(run: Prepared, stored: dict[str, Any]) -> bool:
    if run.settings.peft and stored and (trained := run.settings.tokenizer and run.settings.tokenizer.train):
        return trained.vocab_size > stored.get("vocab_size", 0) or stored.get("eos_token_id") != 0
    return bool(new_token_ids(run.engine))


def _is_now_balanced(run: Prepared, config: dict[str, Any]) -> bool:
    model = run.settings.model
    if run.settings.peft or model.user_file() or not model.balance_experts:
        return False
    if "output_router_logits" in model.settings or config.get("output_router_logits"):
        return False
    counts = [value for key, value in config.items() if _EXPERTS.fullmatch(key) and isinstance(value, int)]
    return max(counts) > 1 if counts else bool(_WITH_EXPERTS.search(model.architecture or config.get("model_type", "")))
