"""The bytes that a GPU sends to other nodes in a step of Llama 3 8B, counted from the collectives of a rehearsal.

python -m benchmarks.traffic [--gpus N ...]

The batch is 512 x 8,192 tokens, and a node has 8 GPUs. Gathers and reductions are taken to run as NCCL's rings, which
leave each node once; an all-to-all sends each part straight to its receiver.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.own_engine import spec_of
from benchmarks.shapes import Shape, llama
from benchmarks.turns import Seat
from training.devices.catalog import find_gpu
from training.engine.backends import resolve_backends
from training.engine.engine import Engine
from training.model.build import build_skeleton
from training.trainer.rehearsal.fit import hardware_of
from training.trainer.rehearsal.make_believe import fake_tensors, first_rank_of
from training.trainer.rehearsal.memory import FEW_BLOCKS, blank_batches

PER_NODE, BLOCKS = 8, 32
TIMES_ROUND_THE_RING = {"_allgather_base_": 1, "_reduce_scatter_base_": 1, "allreduce_": 2}


class Counter(TorchDispatchMode):
    """Of the first rank, which is on the first node."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = 0.0

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        library, _, name = operation.name().partition("::")
        if "c10d" in library:
            group = dist.ProcessGroup.unbox(next(each for each in arguments if isinstance(each, torch.ScriptObject)))
            ranks = dist.get_process_group_ranks(group)
            here = sum(rank < PER_NODE for rank in ranks)
            tensors = [leaf for leaf in tree_leaves(arguments) if torch.is_tensor(leaf)]
            if name == "alltoall_base_":  # every peer is sent as much
                self.bytes += tensors[1].nbytes * (1 - here / len(ranks))
            elif here < len(ranks):
                whole = max(tensor.nbytes for tensor in tensors)
                self.bytes += TIMES_ROUND_THE_RING[name] * whole * (1 - 1 / len(ranks)) / here
        return operation(*arguments, **keywords or {})


def bytes_to_other_nodes(gpus: int, blocks: int, **train: Any) -> float:
    shape = Shape(llama(4096, 14336, blocks, 128256, num_attention_heads=32, num_key_value_heads=8), 8192, 1, 512)
    gpu = find_gpu("H100")
    assert gpu
    with tempfile.TemporaryDirectory() as folder, first_rank_of(gpus, "cuda") as device:
        spec = spec_of(Seat(shape, Path(folder), 1, {"micro_batch_size": 1} | train, ranks=PER_NODE))
        plain = {"compile": False, "optimizer": "torch", "loss": "chunked", "attention": "sdpa"}
        backends = resolve_backends(spec, hardware_of(gpu), None).model_copy(update=plain)
        skeleton = build_skeleton(spec, backends.precision)
        with fake_tensors(skeleton, device):
            engine = Engine(spec, backends, device, resuming=True, skeleton=skeleton)
            with Counter() as counter:
                engine.step(1, blank_batches(engine), 1, 0.0)
    return counter.bytes


def at_full_depth(gpus: int, **train: Any) -> float:
    few, more = (bytes_to_other_nodes(gpus, blocks, **train) for blocks in (FEW_BLOCKS, FEW_BLOCKS + 1))
    return few + (more - few) * (BLOCKS - FEW_BLOCKS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpus", type=int, nargs="+", choices=(16, 32, 64, 128, 256, 512), default=(512, 64, 16))
    for gpus in parser.parse_args().gpus:
        for sharding in ("full", "grad_op", "hybrid", "none"):
            exact, fast = (at_full_depth(gpus, sharding=sharding, determinism=level) for level in ("exact", "fast"))
            figures = f"exact {exact / 1e9:6.1f} GB, fast {fast / 1e9:6.1f} GB: {exact / fast:.2f}"
            print(f"{gpus:>4} GPUs, {sharding:<8} {figures}", flush=True)


if __name__ == "__main__":
    main()
