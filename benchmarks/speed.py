"""samerun's engine at its defaults, against other trainers and against its own other settings.

python -m benchmarks.speed [RACE] [--shapes NAME ...] [--cores N] [--rounds N] [--peers PYTHON]

peers   against Trainer and, with the Python of a venv that has them, litgpt and OLMo-core
exact   against `determinism: fast`; on a GPU for each attention kernel that is there
fp8     against bf16, and what `samerun plan` expects of the memory against the peak
cores   one core against all
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.own_engine import as_contender, spec_of
from benchmarks.race import race
from benchmarks.shapes import CORES, DEVICE, ON_GPU, SHAPES, TINY
from benchmarks.turns import Contender, Seat
from training.devices.local import processor_name
from training.engine.hardware import own_hardware
from training.trainer.rehearsal.fit import Placement

NewSeat = Callable[..., Seat]
"""Takes the contender's settings."""


def peers(title: str, seat: NewSeat, options: argparse.Namespace) -> None:
    theirs = {
        "Trainer, compiled": Contender("benchmarks.peers:trainer", seat(torch_compile=True, optim="adamw_torch_fused"))
    }
    theirs["Trainer, defaults"] = Contender("benchmarks.peers:trainer", seat())
    if options.peers:
        python = str(options.peers.absolute())
        theirs["litgpt, compiled"] = Contender("benchmarks.peers:litgpt", seat(), python=python)
        theirs["OLMo-core, compiled"] = Contender("benchmarks.peers:olmo_core", seat(), python=python)
    ours = {"samerun": as_contender(seat())}
    if not ON_GPU:
        ours["samerun, compiled"] = as_contender(seat(compile=True))
    race(title, ours | theirs, theirs, options.rounds)


def exact(title: str, seat: NewSeat, options: argparse.Namespace) -> None:
    libraries = own_hardware(DEVICE, 1).libraries
    kernels = ["sdpa", *["flash"] * ("flash-attn" in libraries), *["flash3"] * ("flash-attn 3" in libraries)]
    contenders = {
        f"{level}, {kernel}": as_contender(seat(determinism=level, attention=kernel))
        for kernel in kernels
        for level in ("exact", "fast")
    }
    if ON_GPU:
        contenders["fast, auto"] = as_contender(seat(determinism="fast"))
    else:  # `exact` takes smaller micro-batches, to leave work for more ranks
        contenders["exact, 4 rows a pass"] = as_contender(seat(micro_batch_size=min(seat().shape.rows, 4)))
    race(title, contenders, [name for name in contenders if name.startswith("fast")], options.rounds)


def fp8(title: str, seat: NewSeat, options: argparse.Namespace) -> None:
    seats = {"bf16": seat(precision="bf16-mixed"), "fp8": seat(precision="bf16-mixed", fp8=True)}
    laps = race(title, {name: as_contender(each) for name, each in seats.items()}, ["bf16"], options.rounds)
    for name, own in laps.items():
        planned = Placement(spec_of(seats[name]), own_hardware(DEVICE, 1), 1).need().bytes
        print(f"{name}: planned {planned / 2**20:,.0f} MiB, {planned / own[-1].peak_bytes:.2f} of the peak", flush=True)


def cores(title: str, seat: NewSeat, options: argparse.Namespace) -> None:
    contenders = {
        "1 core": as_contender(replace(seat(), cores=1)),
        f"{CORES} cores": as_contender(replace(seat(), cores=CORES)),
    }
    race(title, contenders, ["1 core"], options.rounds)


def main() -> None:
    races, shapes = {each.__name__: each for each in (peers, exact, fp8, cores)}, SHAPES | {"tiny": TINY}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("race", nargs="?", choices=list(races), default="peers")
    parser.add_argument("--shapes", nargs="+", choices=list(shapes), default=list(SHAPES))
    parser.add_argument("--cores", type=int, choices=range(1, CORES + 1), default=CORES if ON_GPU else 1, metavar="N")
    parser.add_argument("--rounds", type=int, default=4 if ON_GPU else 7, help="timed steps per contender")
    parser.add_argument("--peers", type=Path, metavar="PYTHON")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if ON_GPU:  # Trainer would spread over all visible GPUs
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    print(f"{torch.cuda.get_device_name() if ON_GPU else processor_name()}, torch {torch.__version__}", flush=True)
    for name in options.shapes:
        with tempfile.TemporaryDirectory() as folder:

            def seat(name: str = name, **settings: Any) -> Seat:
                return Seat(shapes[name], Path(tempfile.mkdtemp(dir=folder)), options.cores, settings)

            on_cores = "" if ON_GPU or options.race == "cores" else f" on {options.cores} core(s)"
            races[options.race](name + on_cores, seat, options)


if __name__ == "__main__":
    main()
