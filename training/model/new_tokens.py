"""Under an adapter, trains the rows of tokens that the base has never learned, in the embedding and the output layer.

Each row gets a shift that begins at zero, as an adapter does. The frozen tables stay plain layers.
"""

from typing import Any

import torch
from torch import Tensor, nn


def add_shifts(model: Any, ids: list[int]) -> None:
    embedding, head = _tables(model)
    slots = torch.zeros(len(embedding.weight), dtype=torch.int64)
    slots[ids] = torch.arange(1, len(ids) + 1)  # 0 stands for all other tokens
    embedding.register_buffer("shift_slots", slots, persistent=False)
    head.register_buffer("shifted_ids", torch.tensor(ids), persistent=False)
    embedding.shift = nn.Parameter(torch.zeros(len(ids), embedding.weight.shape[1]))
    is_tied = head.weight is embedding.weight
    head.shift = embedding.shift if is_tied else nn.Parameter(torch.zeros(len(ids), head.weight.shape[1]))
    embedding.register_forward_hook(_shift_embeddings)
    head.register_forward_hook(_shift_logits)


def shifted_weight(head: Any) -> Tensor:
    return head.weight.index_add(0, head.shifted_ids, head.shift) if hasattr(head, "shift") else head.weight


@torch.no_grad()
def fold_shifts(model: Any, into: Any) -> None:
    """Adds the model's shifts to the tables of `into`, which may be the model itself. That can then only be saved."""
    layers, targets = _tables(model), _tables(into)
    if hasattr(layers[1], "shift"):
        for table, shift in {target.weight: layer.shift for layer, target in zip(layers, targets, strict=True)}.items():
            table.index_add_(0, layers[1].shifted_ids, shift.to(table.dtype))
        for layer in layers:
            del layer.shift


def _tables(model: Any) -> list[Any]:
    return [getattr(each, "base_layer", each) for each in (model.get_input_embeddings(), model.get_output_embeddings())]


def _shift_embeddings(embedding: Any, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
    table = nn.functional.pad(embedding.shift, (0, 0, 1, 0))
    shifts = nn.functional.embedding(embedding.shift_slots[arguments[0]], table)
    return output + (shifts * getattr(embedding, "embed_scale", 1)).to(output.dtype)


def _shift_logits(head: Any, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output.index_add(-1, head.shifted_ids, nn.functional.linear(arguments[0], head.shift))
