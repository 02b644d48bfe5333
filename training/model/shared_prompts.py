"""Rows that begin with the same prompt go through the model with one copy of it.

The rows P A1, P A2 become the single row P A1 A2, in which each answer has the positions that follow P. Only attention
mixes tokens, so only for it are they laid out as the two rows again.
"""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from training.data.batches.samples import NO_LOSS, MicroBatch
from training.model.split_attention import Attention


class Layout(NamedTuple):
    """Arrays or tensors of indices."""

    places: Any
    """(rows, width): where each token lies in the single row. Padding points to its first token."""
    origins: Any
    """For each token of the single row, a place where the flattened rows have it."""


def lay_out(batch: MicroBatch) -> Layout:
    width, places, origins = batch.input_ids.shape[1], np.zeros_like(batch.input_ids), list[int]()
    known: dict[bytes, np.ndarray] = {}
    for row, (ids, targets) in enumerate(zip(batch.input_ids, batch.targets, strict=True)):
        learned = np.flatnonzero(targets != NO_LOSS)
        prompt, end = (learned[0] + 1, learned[-1] + 1) if len(learned) else (1, 1)
        shared = known.get(key := ids[:prompt].tobytes(), places[row, :0])
        places[row, :end] = [*shared, *range(len(origins), len(origins) + end - len(shared))]
        origins += range(row * width + len(shared), row * width + end)
        known[key] = places[row, :prompt]
    return Layout(places, np.array(origins))


def sharing_prompts(attend: Attention) -> Attention:
    def attention(module: Any, *tensors: Tensor, layout: Layout | None = None, **options: Any) -> tuple[Tensor, None]:
        if layout is None:
            return attend(module, *tensors, **options)
        places, origins = layout
        rows = (each[0].index_select(1, places.flatten()).unflatten(1, places.shape) for each in tensors[:3])
        result = attend(module, *(each.transpose(0, 1) for each in rows), **options)[0]
        return result.flatten(0, 1).index_select(0, origins)[None], None

    return attention
