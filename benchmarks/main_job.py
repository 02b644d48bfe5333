"""One run with default settings, three times over: undisturbed, killed and resumed, and on two ranks. One hash.

python -m benchmarks.main_job [--text FILE] [--tiny]

It needs neither Snakemake nor Slurm. On a machine with one GPU, the two ranks share it.
"""

import argparse
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.shapes import DEVICE, LLAMA_125M, ON_GPU, TINY
from benchmarks.turns import REPOSITORY
from benchmarks.variations import planner_for
from training.plan.actions import PREPARATION
from training.plan.plan import Planner
from training.plan.without_snakemake import run_without_snakemake
from training.store.run.spec import RunSpec


def start_ranks(planner: Planner, ranks: int, cache: Path) -> list[subprocess.Popen]:
    """With the variables that torchrun would set."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    variables = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    variables |= {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TRITON_CACHE_DIR": str(cache / "triton")}
    if ON_GPU and ranks > torch.cuda.device_count():
        variables["SAMERUN_GPU_COLLECTIVES"] = "gloo"
    command = [sys.executable, "-m", "training.trainer", str(planner.folder / "runs" / "main.json")]
    return [
        subprocess.Popen(command, cwd=REPOSITORY, env=os.environ | variables | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in map(str, range(ranks))
    ]


def kill_after_a_save(process: subprocess.Popen, spec: RunSpec) -> None:
    while process.poll() is None and not spec.trajectory.resume_step():
        time.sleep(0.02)
    process.kill()
    if process.wait() != -signal.SIGKILL or spec.trajectory.resume_step() == spec.settings.train.steps:
        sys.exit("the run ended before it could be killed")
    print(f"killed; it goes on from step {spec.trajectory.resume_step()}", flush=True)


def weights_digest(folder: Path, settings: dict[str, Any], ranks: int = 1, *, killed: bool = False) -> str:
    folder.mkdir()
    with contextlib.chdir(folder):
        planner = planner_for(settings)
        [spec] = run_without_snakemake(planner, PREPARATION).specs
        if killed:
            kill_after_a_save(start_ranks(planner, 1, folder / "first cache")[0], spec)
        if any(process.wait() for process in start_ranks(planner, ranks, folder / "cache")):
            sys.exit(f"{folder.name}: training has failed")
        run_without_snakemake(planner, (*PREPARATION, "evaluate", "export", "publish"))
        run = planner.results / "runs" / "main"
        manifest = json.loads((run / "manifest.json").read_text())
        model = AutoModelForCausalLM.from_pretrained(run / "model").to(DEVICE)
        assert model(torch.arange(8, device=DEVICE)[None]).logits.isfinite().all()
        evaluation = (run / "evaluations.csv").read_text().splitlines()[1]
    print(f"{folder.name}: {manifest['weights_digest']}, {evaluation}; transformers loads the export", flush=True)
    return manifest["weights_digest"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="default: Python's own documentation")
    parser.add_argument("--tiny", action="store_true", help="a model for trying this out on a CPU")
    options = parser.parse_args()
    settings: dict[str, Any] = {
        "model.settings": TINY.settings | {"vocab_size": 2048} if options.tiny else LLAMA_125M,
        "data.sequence_length": TINY.length if options.tiny else 2048,
        "train.steps": 24,
        "optimizer.lr": 6e-4,
        "checkpoint.every_steps": 6,
        "evaluation": {"every_steps": None, "at_start": False, "samples": 8},
        "resources.devices_per_node": 1,
    }
    if options.text:
        source = {"format": "auto", "path": str(options.text.absolute())}
        settings |= {"data.sources.docs": source, "data.holdout": None, "data.validation": ["docs"]}
    with tempfile.TemporaryDirectory() as folder:
        digests = {
            weights_digest(Path(folder, "undisturbed"), settings),
            weights_digest(Path(folder, "killed and resumed"), settings, killed=True),
            weights_digest(Path(folder, "two ranks"), settings, ranks=2),
        }
    if len(digests) > 1:
        sys.exit("the weights differ")
    print("One hash.")


if __name__ == "__main__":
    main()
