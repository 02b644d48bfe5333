"""Which parameters get weight decay."""

from collections.abc import Collection

from torch import nn


def undecayed_names(model: nn.Module, kinds: Collection[str]) -> set[str]:
    """An output layer that is tied to the embedding counts as an embedding."""
    spared = set()
    for module in model.modules():
        is_norm = "norm" in type(module).__name__.lower()
        for name, parameter in module.named_parameters(recurse=False):
            is_kind = {"bias": name.endswith("bias"), "norm": is_norm, "embedding": isinstance(module, nn.Embedding)}
            if any(is_kind[kind] for kind in kinds):
                spared.add(id(parameter))
    return {name for name, parameter in model.named_parameters() if id(parameter) in spared}
