"""Mixtures of experts: the kernel for their products, and how evenly they spread their tokens."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

Choice = tuple[Tensor, Tensor]  # A router's logits, and the experts that it has chosen.
GROUPED_ROW_BYTES = 16  # torch's grouped matrix product needs each row to be a multiple of this


def suits_grouped_product(model: nn.Module, dtype: torch.dtype) -> bool:
    stacks = (weight for name, weight in model.named_parameters() if weight.ndim == 3 and "experts" in name)
    return all(size * dtype.itemsize % GROUPED_ROW_BYTES == 0 for weight in stacks for size in weight.shape[1:])


def allow_experts_of_any_size(model: Any, dtype: torch.dtype) -> None:
    """transformers takes the grouped product without a look at the sizes. Others have to go expert by expert."""
    if not suits_grouped_product(model, dtype) and hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation("eager")


def routers_of(model: nn.Module) -> list[nn.Module]:
    """In transformers, a router stands beside a module called `experts` or, in JetMoE, `input_linear`."""
    blocks = (dict(module.named_children()) for module in model.modules())
    return [
        block[name]
        for block in blocks
        if block.keys() & {"experts", "input_linear"}
        for name in ("gate", "router")
        if name in block
    ]


@contextmanager
def watching_routers(model: Any) -> Iterator[list[Choice]]:
    choices: list[Choice] = []

    def note(router: nn.Module, arguments: Any, output: Any) -> None:
        tensors = [each for each in (output if isinstance(output, tuple) else [output]) if isinstance(each, Tensor)]
        scores = [each for each in tensors if each.is_floating_point() and each.ndim > 1]
        logits = max(scores, key=lambda each: each.shape[-1])
        chosen = [each for each in tensors if not each.is_floating_point() and each.ndim > 1]
        top_k = getattr(model.config.get_text_config(), "num_experts_per_tok", 1)
        choices.append((logits.flatten(0, -2).float(), chosen[0] if chosen else logits.topk(top_k).indices))

    with ExitStack() as hooks:
        for router in routers_of(model):
            hooks.enter_context(router.register_forward_hook(note))
        yield choices


def measure_balance(choices: list[Choice]) -> dict[str, float]:
    """The balancing loss as transformers defines it, and the extreme loads of any layer as multiples of an even one."""
    tokens, experts = choices[0][0].shape
    routed = torch.stack([torch.bincount(chosen.flatten(), minlength=experts) / tokens for _, chosen in choices])
    probabilities = torch.stack([logits.softmax(-1).mean(0) for logits, _ in choices])
    loads = routed / routed.mean(1, keepdim=True)
    loss = experts * (routed.mean(0) * probabilities.mean(0)).sum()
    return {"balancing_loss": loss.item(), "max_load": loads.max().item(), "min_load": loads.min().item()}
