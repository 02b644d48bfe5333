"""The `model.mup` section."""

from training.settings.base import Count, Positive, Section
from training.settings.document import Document
from training.settings.formulas import with_formulas_worked_out

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "phi3", "gpt2")
WIDTH_KEYS, HEAD_KEYS = ("hidden_size", "n_embd"), ("num_attention_heads", "n_head")


class Mup(Section):
    """The maximal update parametrization (muP), under which the best learning rate is the same at every width."""

    base_width: Count
    """The `hidden_size` at which nothing is changed."""
    base_heads: Positive | None = None
    """The attention heads at that width. Default: what your formula for them gives there, or else as many as now."""


def fill_in_base_heads(written: Document, worked_out: Document) -> None:
    """Whether a wider model has more heads or larger ones shows only in the formulas."""
    mup, settings = worked_out.get(("model", "mup")), written.get(("model", "settings"))
    if not (isinstance(mup, dict) and isinstance(settings, dict)) or mup.get("base_heads"):
        return
    formulas = [key for key in HEAD_KEYS if isinstance(settings.get(key), dict)]
    if formulas and isinstance(width := mup.get("base_width"), int):
        at_base = written.copy()
        at_base.values["model"]["settings"] |= {key: width for key in WIDTH_KEYS if key in settings}
        mup["base_heads"] = with_formulas_worked_out(at_base).get(("model", "settings", formulas[0]))
