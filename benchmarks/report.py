"""Size and build time of the report for a large study: `python -m benchmarks.report [--runs 20] [--steps 800000]`."""

import argparse
import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.analysis.made_up_results import write_experiment, write_run

BUILD = "import pathlib, sys, analysis.report; analysis.report.write_report(pathlib.Path(sys.argv[1]))"
MOST_MEGABYTES, MOST_SECONDS = 15, 60


def write_study(results: Path, runs: int, steps: int, spike_at: int) -> None:
    """Learning rates by four seeds, with an evaluation and the norms of 150 parameters 400 times per run."""
    names = []
    for number in range(runs):
        lr, seed = 2 ** (number // 4) / 10_000, number % 4
        names.append(f"lr={lr},seed={seed}")
        spike = spike_at if number == 0 else None
        write_run(results, names[-1], steps=steps, lr=lr, seed=seed, spike_at=spike, evaluations=401, parameters=150)
    write_experiment(results, names, ("optimizer.lr", "seed"))


def shows_spike(report: Path, step: int) -> bool:
    data = json.loads(re.findall(r'id="data">(.*?)</script>', report.read_text("utf-8"))[0])
    line = data["charts"][0]["lines"][0]
    return line["x"][line["y"].index(max(line["y"]))] == step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--steps", type=int, default=800_000)
    parser.add_argument("--keep", type=Path, help="copy the report here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        report, spike_at = Path(folder) / "report.html", options.steps * 4 // 7
        write_study(report.parent, options.runs, options.steps, spike_at)
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", BUILD, folder], check=True)
        seconds, megabytes = time.perf_counter() - start, report.stat().st_size / 1e6
        spike = shows_spike(report, spike_at)
        if options.keep:
            options.keep.write_bytes(report.read_bytes())
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{options.runs} runs of {options.steps:,} steps: {megabytes:.1f} MB in {seconds:.1f} s")
    print(f"CPU time {usage.ru_utime + usage.ru_stime:.1f} s, peak memory {usage.ru_maxrss / 1e3:.0f} MB")
    print(f"The one-step spike is {'shown' if spike else 'missing'}")
    sys.exit(not (spike and megabytes < MOST_MEGABYTES and seconds < MOST_SECONDS))


if __name__ == "__main__":
    main()
