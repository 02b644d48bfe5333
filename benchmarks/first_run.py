"""`make run` after the install, in a fresh copy of the working tree.

python -m benchmarks.first_run [--rounds 2]

Wall times mean something only on a machine that does nothing else. CPU times include the detached training job.
"""

import argparse
import contextlib
import csv
import ctypes
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

REPOSITORY = Path(__file__).parents[1]
PR_SET_CHILD_SUBREAPER = 36  # from linux/prctl.h


class Lap(NamedTuple):
    wall: float
    cpu: float
    outside: float
    """The wall time outside the training steps."""
    lines: int
    weights: str


def copy_working_tree(folder: Path) -> None:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=REPOSITORY, text=True).split("\0")[:-1]:
        if os.path.lexists(REPOSITORY / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name, follow_symlinks=False)


def make_run(checkout: Path) -> Lap:
    """This process's environment counts as the install."""
    command = ["make", "run", f"VENV={sys.prefix}", "--old-file=env"]
    started, cpu_before = time.perf_counter(), _cpu_of_children()
    call = subprocess.run(
        command,
        cwd=checkout,
        env=os.environ | {"PYTHONPATH": f"{checkout}{os.pathsep}{checkout}/workflow/plugins"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    wall = time.perf_counter() - started
    if call.returncode:
        sys.exit(call.stdout)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    run = checkout / "results/demo/runs/main"
    weights = json.loads((run / "manifest.json").read_text())["weights_digest"]
    in_steps = sum(float(row["step_seconds"]) for row in csv.DictReader((run / "metrics.csv").read_text().splitlines()))
    return Lap(wall, _cpu_of_children() - cpu_before, wall - in_steps, len(call.stdout.splitlines()), weights)


def _cpu_of_children() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    rounds = parser.parse_args().rounds
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # detached processes become children of this one
    laps = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            copy_working_tree(Path(folder))
            laps.append(lap := make_run(Path(folder)))
        print(f"{lap.wall:7.1f} s wall{lap.outside:7.1f} s outside the steps{lap.cpu:7.1f} s CPU{lap.lines:5} lines")
    if len({lap.weights for lap in laps}) > 1:
        sys.exit("the weights differ from round to round")
    print(f"share of the time outside the steps: {statistics.median(lap.outside / lap.wall for lap in laps):.2f}")


if __name__ == "__main__":
    main()
