"""Where the time of samerun's step goes, by kind of work.

python -m benchmarks.step_profile [SHAPE] [--compile | --no-compile]
"""

import argparse
import re
import tempfile
from collections import defaultdict
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from benchmarks import own_engine
from benchmarks.shapes import ON_GPU, SHAPES
from benchmarks.turns import Seat

STEPS = 3
PRODUCT = r"^aten::(mm|addmm|bmm)"
# An operation counts towards the first kind whose pattern is found in its name followed by its callers' names.
KINDS = {
    "matrix products of the output layer": PRODUCT + ".*_LinearCrossEntropy",
    "matrix products of the blocks": PRODUCT,
    "attention": "attention|flash_attn",
    "the rest of the loss": "_LinearCrossEntropy",
    "optimizer": r"Optimizer\.step",
    "FSDP's copies": "FSDP::",
    "norms, rotary embeddings, activations and the rest": "",
}


def kind_of(event: Any) -> str:
    names = []
    while event:
        names.append(event.name)
        event = event.cpu_parent
    return next(kind for kind, pattern in KINDS.items() if re.search(pattern, " ".join(names)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", nargs="?", choices=list(SHAPES), default=next(iter(SHAPES)))
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default="auto")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        steps = own_engine.steps(Seat(SHAPES[arguments.shape], Path(folder), 1, {"compile": arguments.compile}))
        list(islice(steps, 2))
        torch.ones(2**29)  # the profiler makes the heap grow, and the first touch of a page is not the step's cost
        with torch.profiler.profile() as profile:
            list(islice(steps, STEPS))
    times: dict[str, float] = defaultdict(float)
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CPU:  # it is also credited with the kernels that it launched
            times[kind_of(event)] += event.self_device_time_total if ON_GPU else event.self_cpu_time_total
    for kind in KINDS:
        print(f"{kind:<52}{times[kind] / STEPS / 1e3:>8,.0f} ms{times[kind] / sum(times.values()):>8.1%}")


if __name__ == "__main__":
    main()
