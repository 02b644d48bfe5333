"""That no process holds the whole model: peak resident memory with about 400M parameters on 4 CPU ranks.

    python -m benchmarks.memory

The Hub is the tests' stand-in, on this machine. It needs 12 GB of disk and as much memory.
"""

import contextlib
import importlib
import multiprocessing
import os
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.variations import planner_for
from training.plan.actions import PREPARATION
from training.plan.identity import upload_key
from training.plan.without_snakemake import run_without_snakemake
from training.store.files import read_json
from training.store.run.inventory import Inventory
from training.store.run.spec import RunSpec

RANKS = 4
SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 20, "num_attention_heads": 16}
SETTINGS = {
    "model.settings": SIZES | {"vocab_size": 32000},
    "data.sequence_length": 16,
    "data.holdout": 0,
    "train": {"steps": 1, "global_batch_size": RANKS, "micro_batch_size": 1},
    "checkpoint": {"every_steps": 1},
    "resources.devices_per_node": RANKS,
    "upload": {"repo": "lab/model", "checkpoints": "all"},
}
ALLOWED_SHARE = 0.5  # of the fp32 model


def resident(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) << 10


def above_idle(work: Callable[..., Any], *arguments: Any) -> int:
    """Runs in a fresh process. Idle is that process once it has imported torch, transformers and samerun."""
    for module in (
        "training.trainer.start",
        "training.evaluation.export.folder",
        "transformers.models.llama.modeling_llama",
    ):
        importlib.import_module(module)

    idle = resident("VmRSS")
    work(*arguments)
    return resident("VmHWM") - idle


def start_rank(run_file: Path, rank: int, pretrained: str | None) -> None:
    from training.engine.hardware import common_hardware
    from training.trainer.start import build_engine, join_ranks

    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS))
    spec = RunSpec.read(run_file)
    spec = spec.model_copy(update={"engine": spec.engine.model_copy(update={"pretrained": pretrained})})
    device = join_ranks(spec, f"file://{Path.cwd()}/rendezvous-{bool(pretrained)}")
    build_engine(spec, device, common_hardware(device, RANKS), None, Path.cwd())


def export(run_file: Path) -> None:
    from training.launch.stages.export import run

    run(run_file)


def upload_checkpoint(run_file: Path) -> None:
    from training.results.services.upload import run

    run(run_file, [1], upload_key(RunSpec.read(run_file), final=False))


def peak(work: Callable[..., Any], *calls: tuple[Any, ...]) -> int:
    with multiprocessing.get_context("spawn").Pool(len(calls), maxtasksperchild=1) as pool:
        return max(pool.starmap(above_idle, [(work, *call) for call in calls], chunksize=1))


def main() -> None:
    from tests.results.services.hub_stand_in import HubStandIn

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), HubStandIn() as hub:
        os.environ.update(hub.environment, HF_HUB_DISABLE_PROGRESS_BARS="1")
        planner = planner_for(SETTINGS)
        [spec] = run_without_snakemake(planner, (*PREPARATION, "train")).specs
        run_file, whole = (
            planner.folder / "runs/main.json",
            4 * read_json(spec.check / "check.json")["model"]["parameters"],
        )
        peaks = {"export": peak(export, (run_file,)), "upload of a checkpoint": peak(upload_checkpoint, (run_file,))}
        assert "model.safetensors" in hub.repos["lab/model"]["step-1"]
        for name, pretrained in {"from scratch": None, "pretrained": str(Inventory(spec).export)}.items():
            ranks = [(run_file, rank, pretrained) for rank in range(RANKS)]
            peaks[f"a rank's start, {name}"] = peak(start_rank, *ranks) - whole // RANKS
    print(f"{whole // 4:,} parameters. Above an idle process and a rank's own share:")
    for name, size in peaks.items():
        print(f"{name:<32}{size / 2**20:>8,.0f} MiB{size / whole:>8.0%} of the fp32 model")
    if max(peaks.values()) > ALLOWED_SHARE * whole:
        sys.exit(f"more than {ALLOWED_SHARE:.0%}")


if __name__ == "__main__":
    main()
