"""The maximal update parametrization (Yang et al. 2022, arXiv 2203.03466, table 8), in a plain transformers model.

muP multiplies the logits and the attention scores by constants. Here each constant is folded into a weight: that weight
starts so many times as large, and learns so many times as fast. The size of Adam's and Muon's updates does not depend
on that of the gradient, so the training is the same, and the model needs no code of its own.
"""

import math
from typing import Any

import torch

from training.model.config import head_size
from training.model.structure import blocks_of
from training.settings.resolved import EngineSpec

FINAL_NORMS = ("model.norm.", "transformer.ln_f.")
# By family, the layers that take the attention's constant, each with the power that it takes. Where one layer makes
# queries, keys and values, it scales all three, and the next layer undoes that for the values.
ATTENTION = {
    "gpt2": {".attn.c_attn.": 0.5, ".attn.c_proj.weight": -0.5},
    "phi3": {".qkv_proj.": 0.5, ".o_proj.weight": -0.5},
    "qwen3": {".q_norm.": 1.0},
}
QUERIES = {".q_proj.": 1.0}


@torch.no_grad()
def rescale_initial_weights(model: Any, spec: EngineSpec) -> None:
    factors = _factors(model, spec, matrix_power=-0.5)
    for name, parameter in model.named_parameters():
        parameter.mul_(factors[name])


def rate_factors(model: Any, spec: EngineSpec) -> dict[str, float]:
    """Each parameter's learning rate, as a multiple of the schedule's. Empty without muP, and for an adapter."""
    if not spec.model.mup or spec.peft:
        return {}
    # A matrix's update has to keep its spectral norm. Adam's grows with the width, and Muon's with its square root.
    return _factors(model, spec, matrix_power=-0.5 if spec.optimizer.name == "muon" else -1)


def has_fixed_head_size(spec: EngineSpec) -> bool:
    return "head_dim" in spec.model.settings or spec.model.architecture == "qwen3"


def _factors(model: Any, spec: EngineSpec, matrix_power: float) -> dict[str, float]:
    mup, config = spec.model.mup, model.config
    assert mup
    growth = config.hidden_size / mup.base_width
    base_head_size = mup.base_width / (mup.base_heads or config.num_attention_heads)
    attention = 1.0 if has_fixed_head_size(spec) or growth == 1 else math.sqrt(base_head_size / head_size(config))
    matrices = {id(each) for block in blocks_of(model) for each in block.parameters() if each.ndim == 2}
    factors = {}
    for name, parameter in model.named_parameters():
        power = sum(each for layer, each in ATTENTION.get(config.model_type, QUERIES).items() if layer in name)
        of_width = matrix_power if id(parameter) in matrices else -1 if name.startswith(FINAL_NORMS) else 0
        factors[name] = growth**of_width * attention**power
    return factors
