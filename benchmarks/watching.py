"""What a call of Snakemake costs Slurm's controller and the submitting host, with 1 run and with 20.

python -m benchmarks.watching [--seconds 120] [--train]

It uses the cluster whose commands are on PATH, from a folder under the working one. The jobs stay held unless
`--train` lets each take a node.
"""

import argparse
import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from training import cli
from training.cli.common import open_planner
from training.plan.actions import PREPARATION
from training.plan.without_snakemake import run_without_snakemake

COMMANDS = ("sacct", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun")


def counting_path(calls: Path) -> str:
    """A PATH on which each of Slurm's commands adds a line to `calls`, here and in the jobs."""
    for command in COMMANDS:
        wrapper, real = calls.with_name(command), shutil.which(command) or sys.exit(f"there is no {command}")
        wrapper.write_text(f'#!/bin/sh\necho {command} >>{shlex.quote(str(calls))}\nexec {shlex.quote(real)} "$@"\n')
        wrapper.chmod(0o755)
    return f"{calls.parent}{os.pathsep}{os.environ['PATH']}"


def resident_bytes(session: int) -> int:
    total = 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getsid(int(process.name)) == session:
                total += sum(
                    1024 * int(size) for size in re.findall(r"VmRSS:\s+(\d+)", (process / "status").read_text())
                )
    return total


def measure(runs: int, seconds: float, *, train: bool) -> tuple[float, int]:
    """Calls a minute from the last submission on, and the most memory."""
    with contextlib.redirect_stdout(None):
        cli.main(["init", "."])
    settings = yaml.safe_load(Path("config.yaml").read_text())
    settings["train"]["steps"] = 100_000
    settings |= {"sweep": {"seed": list(range(runs))}, "evaluation": {}, "checkpoint": {}}
    settings["resources"] = {"device": "cpu", "sbatch": {"exclusive" if train else "hold": True}}
    Path("config.yaml").write_text(yaml.safe_dump(settings))
    run_without_snakemake(open_planner(argparse.Namespace(configfile=[], config=[])), PREPARATION)
    calls, log = Path("counting/calls").absolute(), Path("snakemake.log")
    calls.parent.mkdir()
    with log.open("w") as output:
        command, environment = ["snakemake", "--profile", "slurm", "all"], os.environ | {"PATH": counting_path(calls)}
        call = subprocess.Popen(command, stdout=output, stderr=output, env=environment, start_new_session=True)
    try:
        while log.read_text().count("started job") < runs:
            if call.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.5)
        calls.write_text("")
        end, peak = time.monotonic() + seconds, 0
        while time.monotonic() < end:
            peak = max(peak, resident_bytes(call.pid))
            time.sleep(1)
        return len(calls.read_text().split()) * 60 / seconds, peak
    finally:
        call.send_signal(signal.SIGINT)
        call.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--train", action="store_true")
    arguments = parser.parse_args()
    for runs in (1, 20):
        with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder, contextlib.chdir(folder):
            calls, memory = measure(runs, arguments.seconds, train=arguments.train)
        print(f"{runs:2} run(s): {calls:.1f} calls a minute, {memory / 1e6:.0f} MB on the submitting host", flush=True)


if __name__ == "__main__":
    main()
