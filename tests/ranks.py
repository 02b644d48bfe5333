"""Runs a function on several gloo processes."""

import multiprocessing
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from training.engine import sharding

# Ranks are forked from one server that has done the slow imports already.
multiprocessing.set_forkserver_preload(["tests.engine.tiny", "transformers.models.llama.modeling_llama", "peft"])


def on_ranks(ranks, function, *arguments, backend="gloo"):
    """Calls a module-level function on each rank, inside a process group, and returns the results in rank order."""
    with tempfile.TemporaryDirectory() as folder:
        details = (ranks, Path(folder), backend, function, arguments)
        torch.multiprocessing.start_processes(_run_rank, details, ranks, start_method="forkserver")
        return [torch.load(Path(folder, f"{rank}.pt"), weights_only=False) for rank in range(ranks)]


def _run_rank(rank, ranks, folder, backend, function, arguments):
    torch.set_num_threads(1)
    sharding.SMALL_ON_CPU = 0  # here tiny models stand for large ones
    dist.init_process_group(
        backend, init_method=f"file://{folder}/rendezvous", rank=rank, world_size=ranks, timeout=timedelta(minutes=5)
    )
    torch.save(function(*arguments), folder / f"{rank}.pt")
    dist.all_reduce(torch.zeros(1))  # nobody leaves while another still talks to it
    dist.destroy_process_group()
