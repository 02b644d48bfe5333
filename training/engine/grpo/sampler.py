"""Continues prompts token by token, with a transformers model and its key-value cache."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Probabilities are summed as whole numbers of this unit, since a GPU adds floats in no fixed order.
WHOLE = 2**40


@dataclass
class Answer:
    ids: list[int] = field(default_factory=list)
    """With the token that ends it, unless it is cut off."""
    log_probs: list[float] = field(default_factory=list)
    entropy: float = 0
    """Summed over its tokens."""
    is_cut_off: bool = True


def accepted_inputs(model: Any) -> Collection[str]:
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    return inspect.signature(base.forward).parameters


def cache_name(model: Any) -> str | None:
    """What the model calls its cache, which differs between the supported versions of transformers."""
    return next((name for name in ("cache", "past_key_values") if name in accepted_inputs(model)), None)


@torch.no_grad()
def sample(
    model: Any,
    prompts: list[list[int]],
    draws: np.ndarray,
    temperature: float,
    stops: Collection[int],
    pulse: Callable[[], None] = lambda: None,
) -> list[list[Answer]]:
    """`draws` has a number from [0, 1) for each prompt, answer and token, and is all the randomness that there is.

    A temperature of 0 takes the likeliest token. `pulse` is called after each token.
    """
    _, group, most_tokens = draws.shape
    device, accepted, cache_key = model.get_input_embeddings().weight.device, accepted_inputs(model), cache_name(model)
    # The experts' balancing loss is for training, and fails beside a cache.
    no_balancing = {"output_router_logits": False} if getattr(model.config, "output_router_logits", False) else {}
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
    positions = torch.tensor([[0] * (width - len(each)) + list(range(len(each))) for each in prompts], device=device)
    answers = [Answer() for _ in range(len(prompts) * group)]
    going, draws = list(range(len(answers))), draws.reshape(len(answers), most_tokens)
    # For each answer that goes on, its row in the last pass. In the first, a group shares the row of its prompt.
    rows, cache = [number // group for number in going], None
    for place in range(most_tokens):
        inputs = {"attention_mask": mask, "position_ids": positions, "logits_to_keep": 1, str(cache_key): cache}
        inputs = {name: value for name, value in inputs.items() if name in accepted}
        output = model(input_ids=ids, use_cache=True, **inputs, **no_balancing)
        logits, cache = output.logits[:, -1].float(), output[cache_key]
        chosen = _choose(logits if place else logits[rows], draws[going, place], temperature)
        for number, token, log_prob, entropy in zip(going, *chosen, strict=True):
            answer = answers[number]
            answer.ids.append(token)
            answer.log_probs.append(log_prob)
            answer.entropy, answer.is_cut_off = answer.entropy + entropy, token not in stops
        rows = [row for row, number in zip(rows, going, strict=True) if answers[number].is_cut_off]
        going = [number for number in going if answers[number].is_cut_off]
        pulse()
        if not going:
            break
        if rows != list(range(len(ids))):
            kept = torch.tensor(rows, device=device)
            cache.reorder_cache(kept)
            mask, positions, rows = mask[kept], positions[kept], list(range(len(rows)))
        ids = torch.tensor([answers[number].ids[-1:] for number in going], device=device)
        mask, positions = torch.nn.functional.pad(mask, (0, 1), value=1), positions[:, -1:] + 1
    return [answers[first : first + group] for first in range(0, len(answers), group)]


def _choose(logits: Tensor, draws: np.ndarray, temperature: float) -> tuple[list[int], list[float], list[float]]:
    """For each row a token, its log-probability, and the entropy of the choice."""
    log_probs = (logits / (temperature or 1)).log_softmax(dim=1)
    probabilities = log_probs.exp()
    if temperature:
        ends = (probabilities * WHOLE).long().cumsum(dim=1)
        points = (torch.from_numpy(draws).to(logits.device)[:, None] * ends[:, -1:]).long()
        tokens = torch.searchsorted(ends, points, right=True).clamp(max=logits.shape[1] - 1)  # logits may be NaN
    else:
        tokens = logits.argmax(dim=1, keepdim=True)
    entropies = -(probabilities * log_probs).nansum(dim=1)
    return tokens[:, 0].tolist(), log_probs.gather(1, tokens)[:, 0].tolist(), entropies.tolist()
