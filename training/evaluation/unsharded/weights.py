"""A checkpoint's weights, a tensor at a time, in one process."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from training.engine.stored_shapes import shapes_and_types
from training.errors import UserError
from training.model.structure import AVERAGED
from training.store.checkpoints import Checkpoint, DamagedCheckpoint


class StoredWeights(Mapping[str, Tensor]):
    """Each is read when it is asked for, and not kept."""

    def __init__(self, checkpoint: Checkpoint, *, averaged: bool = False) -> None:
        """With `averaged`, each trained weight is its moving average."""
        if damaged := checkpoint.damaged_files(("weights",)):
            checkpoint.discard(damaged)
            raise DamagedCheckpoint(checkpoint, damaged)
        self._reader = _RememberingReader(checkpoint.folder / "weights")
        self._stored = shapes_and_types(self._reader)
        self._contents = {name: entry for name, entry in self._stored.items() if not name.startswith(AVERAGED)}
        if averaged and len(self._contents) == len(self._stored):
            raise UserError(f"step {checkpoint.step} has no average of its weights: it was trained without train.ema")
        self._averaged = averaged

    def __getitem__(self, name: str) -> Tensor:
        key = AVERAGED + name if self._averaged and AVERAGED + name in self._stored else name
        size, dtype = self._stored[key]
        wanted = {key: torch.empty(size, dtype=dtype)}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(wanted, storage_reader=self._reader, no_dist=True)
        return wanted[key].to(self._contents[name][1])

    def __contains__(self, name: object) -> bool:
        return name in self._contents

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents)

    def __len__(self) -> int:
        return len(self._contents)


class _RememberingReader(dcp.FileSystemReader):
    """The index has an entry per tensor and rank, which is too much to parse again for each tensor."""

    _index: Any = None

    def read_metadata(self, *arguments: Any, **keywords: Any) -> Any:
        self._index = self._index or super().read_metadata(*arguments, **keywords)
        return self._index
