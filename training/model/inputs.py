"""Moves a micro-batch to the device. Whatever decides a shape is worked out on the host, so no step waits for it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from training.data.batches.samples import NO_LOSS, MicroBatch, Sampled
from training.model.shared_prompts import Layout, lay_out


@dataclass(frozen=True)
class Documents:
    """The documents of a micro-batch, row after row."""

    lengths: list[int]
    """For uncompiled code only: a graph that read them would be compiled anew for each batch."""
    boundaries: Tensor
    numbers: Tensor
    """(rows, length): the document that each token belongs to."""


@dataclass(frozen=True)
class Inputs:
    input_ids: Tensor
    targets: Tensor
    """Of the supervised tokens only."""
    supervised: Tensor | None = None
    """Their places in the flattened batch; None if every token is supervised."""
    position_ids: Tensor | None = None
    documents: Documents | None = None
    """Of whole rows, also where the other fields hold a slice of them."""
    pairs: int = 0
    reference: Tensor | None = None
    split_over: Any = None
    """With context parallelism, the process group whose ranks each hold a slice of these rows."""
    sampled: Sampled | None = None
    layout: Layout | None = None
    """Where rows with the same prompt have been joined into one."""

    @property
    def terms(self) -> int:
        """How many summands the loss has: the pairs, or else the supervised tokens."""
        return self.pairs or len(self.targets)


def to_device(batch: MicroBatch, device: torch.device, length: int | None = None, split_over: Any = None) -> Inputs:
    """With `length`, rows are padded on the right to that many tokens."""
    rows, width = batch.input_ids.shape
    length = length or width
    padding, own = ((0, 0), (0, length - width)), slice(None)
    positions = documents = None
    if batch.position_ids is not None:
        positions = np.pad(batch.position_ids, padding)
        positions[:, width:] = np.arange(length - width)
        documents = _find_documents(positions, device)
    if split_over is not None:
        per_rank = length // split_over.size()
        own = slice(split_over.rank() * per_rank, (split_over.rank() + 1) * per_rank)
        positions = np.tile(np.arange(length), (rows, 1)) if positions is None else positions
    targets = np.pad(batch.targets, padding, constant_values=NO_LOSS)[:, own].ravel()
    supervised = np.flatnonzero(targets != NO_LOSS)
    return Inputs(
        input_ids=_send(np.pad(batch.input_ids, padding)[:, own], device),
        targets=_send(targets[supervised], device),
        supervised=None if len(supervised) == len(targets) else _send(supervised, device),
        position_ids=None if positions is None else _send(positions[:, own], device),
        documents=documents,
        pairs=rows // 2 if batch.is_paired else 0,
        reference=None if batch.reference is None else _send(batch.reference, device),
        split_over=split_over,
        sampled=_send_sampled(batch, device),
    )


def with_shared_prompts(batch: MicroBatch, device: torch.device) -> Inputs:
    layout, is_learned = lay_out(batch), batch.targets != NO_LOSS
    return Inputs(
        input_ids=_send(batch.input_ids.ravel()[layout.origins][None], device),
        targets=_send(batch.targets[is_learned], device),
        supervised=_send(layout.places[is_learned], device),
        position_ids=_send(layout.origins[None] % batch.input_ids.shape[1], device),
        sampled=_send_sampled(batch, device),
        layout=Layout(*(_send(indices, device) for indices in layout)),
    )


def idle_inputs(device: torch.device, rows: int = 1, length: int = 2) -> Inputs:
    """A batch without loss, for a rank that has no work but must join the others' collectives."""
    nothing = torch.zeros(0, dtype=torch.int64, device=device)
    return Inputs(torch.zeros(rows, length, dtype=torch.int64, device=device), nothing, nothing)


def _find_documents(positions: np.ndarray, device: torch.device) -> Documents:
    is_start = np.diff(positions, prepend=positions[:, :1]) != 1
    boundaries = np.append(np.flatnonzero(is_start), positions.size).astype(np.int32)
    numbers = is_start.cumsum(axis=1, dtype=np.int32)
    documents = Documents(np.diff(boundaries).tolist(), _send(boundaries, device), _send(numbers, device))
    torch._dynamo.maybe_mark_dynamic(documents.boundaries, 0)  # one graph serves any number of documents
    return documents


def _send_sampled(batch: MicroBatch, device: torch.device) -> Sampled | None:
    return batch.sampled and Sampled(*(_send(values, device) for values in batch.sampled))


def _send(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
