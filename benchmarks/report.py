"""A large study's report: its size, and how long it takes to build and to open in Chromium.

python -m benchmarks.report [--runs 200] [--steps 100000]
"""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from analysis.report import write_report
from tests.analysis.made_up_results import write_experiment, write_run

PAINTED = "() => new Promise(done => requestAnimationFrame(() => setTimeout(done)))"
MOST_MEGABYTES, MOST_SECONDS_TO_OPEN = 20, 3


def write_study(results: Path, runs: int, steps: int, spike_at: int) -> None:
    """Learning rates by four seeds, with an evaluation and the norms of 150 parameters 100 times per run."""
    names = []
    for number in range(runs):
        lr, seed = round(1e-4 * 100 ** (number // 4 * 4 / runs), 7), number % 4
        names.append(f"lr={lr},seed={seed}")
        spike = spike_at if number == 0 else None
        write_run(results, names[-1], steps=steps, lr=lr, seed=seed, spike_at=spike, evaluations=101, parameters=150)
    write_experiment(results, names, ("optimizer.lr", "seed"))


def open_in_browser(report: Path, spike_at: int) -> tuple[float, float, bool]:
    """The seconds until the page can be read, those until its loss is drawn, and whether that has the spike."""
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"]).new_page()
        page.wait_for_timeout(2000)  # a reader's browser has finished starting
        start = time.perf_counter()
        page.goto(report.as_uri())
        page.evaluate(PAINTED)
        opened = time.perf_counter() - start
        page.evaluate("() => document.getElementById('loss').scrollIntoView()")
        page.wait_for_function("() => document.querySelector('#loss .js-line')")
        page.evaluate(PAINTED)
        drawn = time.perf_counter() - start
        line = page.evaluate("() => document.getElementById('loss').data[0]")
    return opened, drawn, line["x"][line["y"].index(max(line["y"]))] == spike_at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--keep", type=Path, help="copy the report here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        report, spike_at = Path(folder) / "report.html", options.steps * 4 // 7
        write_study(report.parent, options.runs, options.steps, spike_at)
        start = time.perf_counter()
        write_report(report.parent)
        seconds, megabytes = time.perf_counter() - start, report.stat().st_size / 1e6
        write_study(small := report.parent / "small", 1, 200, 100)
        write_report(small)
        least = min(open_in_browser(small / "report.html", 100) for _ in range(3))[1]
        opened, drawn, spike = sorted(open_in_browser(report, spike_at) for _ in range(3))[1]
        if options.keep:
            options.keep.write_bytes(report.read_bytes())
    print(f"{options.runs} runs of {options.steps:,} steps: {megabytes:.1f} MB in {seconds:.1f} s")
    print(
        f"It opens in {opened:.1f} s. Its loss is drawn after {drawn:.1f} s, {drawn / least:.1f} times one short run's"
    )
    print(f"The one-step spike is {'shown' if spike else 'missing'}")
    sys.exit(not (spike and megabytes < MOST_MEGABYTES and drawn < MOST_SECONDS_TO_OPEN))


if __name__ == "__main__":
    main()
