"""Gradient accumulation: in each round of a step, every rank computes one share of the batch.

A share is a micro-batch or, with context parallelism, a slice of its rows' tokens.
"""

from typing import Any

import torch
import torch.distributed as dist

from training.data.batches.samples import MicroBatch
from training.data.batches.sizes import batch_size_at
from training.engine.backends import warn_once
from training.engine.reduction.order import Deal
from training.engine.transforms import compiled_length
from training.errors import UserError
from training.model.attention import is_mask_free
from training.model.checks import can_isolate_documents
from training.model.fp8 import fp8_length
from training.model.inputs import Inputs, idle_inputs, to_device, with_shared_prompts
from training.settings.resolved import Backends, EngineSpec


class Rounds:
    def __init__(self, spec: EngineSpec, backends: Backends, team: int, model: Any) -> None:
        self._spec, self._backends, self._slices = spec, backends, spec.train.context_parallel
        self._ranks, self._team = dist.get_world_size(), team
        self._shares_prompts = (
            spec.sample.is_sampled
            and not backends.compile
            and is_mask_free(model.config)
            and can_isolate_documents(spec)
        )
        self._check()
        self._split_over = dist.new_subgroups(self._slices)[0] if self._slices > 1 else None

    def deal(self, step: int) -> Deal:
        return self.deal_of(batch_size_at(self._spec.train, step))

    def deal_of(self, rows: int) -> Deal:
        return Deal(rows // self._backends.micro_batch_size * self._slices, self._ranks, self._team)

    def micro_batches(self, step: int, rank: int) -> list[tuple[int, int]]:
        deal, rows = self.deal(step), self._backends.micro_batch_size
        shares = (deal.share(rank, turn) for turn in range(deal.rounds))
        return [(share // self._slices * rows, rows) for share in shares if share is not None]

    def inputs(self, batch: MicroBatch | None, device: torch.device) -> Inputs:
        """The micro-batch, or this rank's slice of it. Without one it idles, but joins the others' collectives."""
        if batch is not None and self._shares_prompts:
            return with_shared_prompts(batch, device)
        if batch is not None:
            return to_device(batch, device, self._padded_length(*batch.input_ids.shape), self._split_over)
        rows, length = self._backends.micro_batch_size * self._spec.sample.rows, self._spec.sequence_length
        rows, length = (rows, length) if self._backends.compile else (1, 2)
        return idle_inputs(device, rows, self._padded_length(rows, length) // self._slices)

    def _padded_length(self, rows: int, length: int) -> int:
        if self._backends.compile:
            length = compiled_length(length, self._spec.sequence_length)
        length = -(-length // self._slices)
        return self._slices * (fp8_length(rows, length) if self._spec.train.fp8 else length)

    def _check(self) -> None:
        if self._ranks % self._slices:
            raise UserError(f"train.context_parallel: {self._ranks} rank(s) are no multiple of {self._slices}")
        rows, size = min(self._spec.train.batch_sizes), self._backends.micro_batch_size
        shares = rows // size * self._slices
        split = (
            f"train.global_batch_size {rows} with micro_batch_size {size} gives {rows // size} micro-batches"
            f"{f' of {self._slices} slices' if self._slices > 1 else ''} for {self._ranks} ranks"
        )
        if shares < self._ranks:
            raise UserError(f"{split}, so some would never get work. Use fewer devices or smaller micro-batches")
        if idle := -shares % self._ranks:
            warn_once(f"{split}, so {idle} of them idle in the last round of each step")
