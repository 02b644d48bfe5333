"""Checkpoints, written beside training: a copy of the shards is taken, and a thread does the rest."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from training.engine.between_ranks import from_all_ranks
from training.engine.engine import Engine
from training.engine.loop.tensors import host_copy, tensor_checksums, write_tensors
from training.store.attempts import Attempt
from training.store.checkpoints import Checkpoint, Part, Record
from training.store.commit import commit
from training.store.files import file_checksum
from training.store.trajectory import Trajectory

Evaluations = dict[str, dict[str, Any]]


class Saver:
    def __init__(
        self,
        trajectory: Trajectory,
        attempt: Attempt,
        engine: Engine,
        resumed: Checkpoint | None,
        after_commit: Callable[[Checkpoint], None],
    ) -> None:
        self._trajectory, self._attempt, self._engine, self._after_commit = trajectory, attempt, engine, after_commit
        self._parent = resumed
        self._group = dist.new_group(backend="gloo")  # collectives of two threads must not share a group
        self._writer = ThreadPoolExecutor(1)
        self._in_flight: Future[None] | None = None
        self._copies: dict[Part, dict[str, Tensor]] = {"weights": {}, "optimizer": {}}

    def save(self, draft: Path, record: Record, parts: tuple[Part, ...], evaluations: Evaluations) -> None:
        """The weights are copied even if they are not saved, since their checksums name the checkpoint."""
        self.wait()
        self._copy("weights", self._engine.weights())
        if "optimizer" in parts:
            self._copy("optimizer", self._engine.optimizer_state())
        self._in_flight = self._writer.submit(self._write, draft, record, parts, evaluations)

    def wait(self) -> None:
        if self._in_flight:
            self._in_flight.result()

    def raise_if_failed(self) -> None:
        if self._in_flight and self._in_flight.done():
            self.wait()

    def _copy(self, part: Part, live: dict[str, Tensor]) -> None:
        self._copies[part] = {name: host_copy(tensor, self._copies[part].get(name)) for name, tensor in live.items()}

    def _write(self, draft: Path, record: Record, parts: tuple[Part, ...], evaluations: Evaluations) -> None:
        mine = {
            f"{part}/{file.name}": file_checksum(file)
            for part in parts
            for file in write_tensors(self._copies[part], draft / part, self._group)
        }
        tensors = tensor_checksums(self._copies["weights"], self._group)
        files = {name: checksum for theirs in from_all_ranks(mine, self._group) for name, checksum in theirs.items()}
        if dist.get_rank() == 0:
            record = record.model_copy(update={"files": files, "tensors": tensors})
            self._parent = commit(self._trajectory, self._attempt, draft, record, self._parent, evaluations)
            self._after_commit(self._parent)
