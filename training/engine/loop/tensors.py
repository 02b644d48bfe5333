"""An engine's tensors on their way into a checkpoint and back. All ranks make the same calls."""

import zlib
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor

from training.engine.backends import resolve_backends
from training.engine.between_ranks import from_first_rank
from training.engine.engine import Engine
from training.engine.hardware import Hardware
from training.engine.kernel_trial import repeats_its_bits
from training.engine.optim.sharded import local
from training.engine.stored_shapes import shapes_and_types
from training.model.structure import AVERAGED
from training.settings.resolved import Backends
from training.store.backends import read_backends
from training.store.checkpoints import Checkpoint
from training.store.run.spec import RunSpec


def build_engine(
    spec: RunSpec, device: torch.device, hardware: Hardware, checkpoint: Checkpoint | None, scratch: Path
) -> Engine:
    """With the tensors of the checkpoint or, without one, the initial weights."""
    stored = from_first_rank(None if dist.get_rank() else read_backends(spec.trajectory.lineage, device.type))
    trial = partial(repeats_its_bits, spec.engine, device)
    backends = resolve_backends(spec.engine, hardware, Backends.model_validate(stored) if stored else None, trial)
    engine = Engine(spec.engine, backends, device, resuming=checkpoint is not None, scratch=scratch)
    if checkpoint:
        _load_weights(engine, checkpoint.folder / "weights")
        optimizer = checkpoint.folder / "optimizer"
        if (optimizer / ".metadata").exists():  # an optimizer may have no state
            contents = shapes_and_types(dcp.FileSystemReader(optimizer))
            engine.load_optimizer_state(contents, lambda tensors: dcp.load(tensors, checkpoint_id=optimizer))
    return engine


def _load_weights(engine: Engine, folder: Path) -> None:
    """An average begins at the weights themselves if the run that this one goes on from kept none."""
    weights, begun = engine.weights(), set[str]()
    if engine.spec.train.ema:
        stored = shapes_and_types(dcp.FileSystemReader(folder))
        begun = {name for name in weights if name.startswith(AVERAGED) and name not in stored}
    dcp.load({name: tensor for name, tensor in weights.items() if name not in begun}, checkpoint_id=folder)
    for name in begun:
        local(weights[name]).copy_(local(weights[name.removeprefix(AVERAGED)]))


def write_tensors(tensors: dict[str, Tensor], folder: Path, group: Any) -> list[Path]:
    """Returns the files that this rank wrote."""
    if tensors:
        dcp.save(tensors, storage_writer=dcp.FileSystemWriter(folder, per_thread_copy_ahead=0), process_group=group)
    folder.mkdir(exist_ok=True)
    rank = dist.get_rank()
    return [*folder.glob(f"__{rank}_*"), *(folder.glob(".metadata") if rank == 0 else ())]


@torch.no_grad()
def host_copy(tensor: Tensor, earlier: Tensor | None) -> Tensor:
    """Into the memory of the last save if there is one, which is several times faster than fresh pages."""
    if earlier is None or (earlier.shape, earlier.dtype) != (tensor.shape, tensor.dtype):
        return tensor.to("cpu", copy=True)
    local(earlier).copy_(local(tensor))
    return earlier


@torch.no_grad()
def tensor_checksums(tensors: dict[str, Tensor], group: Any = None) -> dict[str, int]:
    """The sum of each row's CRC, seeded with the row's number, so it is the same however rows are dealt to ranks."""
    sums = torch.tensor([_rows_checksum(tensor) for tensor in tensors.values()], dtype=torch.int64)
    dist.all_reduce(sums, group=group)
    return dict(zip(tensors, sums.tolist(), strict=True))


def _rows_checksum(tensor: Tensor) -> int:
    first_row, is_first_copy = 0, dist.get_rank() == 0
    if isinstance(tensor, DTensor):
        shards = tensor.device_mesh.get_group("shard")
        first_row = shards.rank() * -(-len(tensor) // shards.size())
        is_first_copy = 0 in dist.get_process_group_ranks(shards)
    shard = torch.atleast_1d(local(tensor))
    if not is_first_copy or not shard.numel():
        return 0
    rows = shard.cpu().contiguous().view(len(shard), -1).view(torch.uint8).numpy()
    return sum(map(zlib.crc32, rows, range(first_row, first_row + len(rows))))
