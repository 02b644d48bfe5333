"""Planning and pruning at the stated limits, in CPU-seconds and beside the same at a small size.

python -m benchmarks.planning
"""

import argparse
import contextlib
import resource
import subprocess
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.made_up_runs import train
from training import cli
from training.cli.common import open_planner
from training.plan.actions import PREPARATION
from training.plan.without_snakemake import run_without_snakemake
from training.store.entries import committing
from training.store.files import write_checked_json, write_json, write_text
from training.store.ranking import METHOD
from training.store.retention import Claim, Retention, prune
from training.store.trajectory import Trajectory

DRY_RUN = ["snakemake", "--profile", "local", "all", "-n"]
CHECKPOINTS = 1600


def cpu_seconds(command: list[str]) -> float:
    """The least of two."""
    spent = []
    for _ in range(2):
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run(command, check=True, capture_output=True)
        spent.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
    return min(spent)


def sweep(runs: int) -> None:
    """The default experiment at many rates: with nothing trained, and with every run finished (by a stand-in)."""
    with contextlib.redirect_stdout(None):
        cli.main(["init", "."])
    settings = yaml.safe_load(Path("config.yaml").read_text())
    settings["evaluation"]["at_start"] = False  # the stand-in saves no step 0
    rates = [round(1e-3 + number * 1e-6, 9) for number in range(runs)]
    Path("config.yaml").write_text(yaml.safe_dump(settings | {"sweep": {"optimizer.lr": rates}}))
    planner = open_planner(no_options := argparse.Namespace(configfile=[], config=[]))
    specs = run_without_snakemake(planner, PREPARATION).specs
    figures = [cpu_seconds(DRY_RUN), cpu_seconds(["samerun", "status"])]
    evaluation = METHOD | {"loss": 1, "rows": []}
    for spec in specs:
        for checkpoint in train(spec.claim.model_copy(update={"awaited": {}}), ranks=1, every=50):
            write_checked_json(checkpoint.result(spec.evaluation_keys["validation"]), evaluation)
        with committing(checkpoint.results / spec.export_key) as draft:
            write_json(draft / "samerun.json", {"step": checkpoint.step})
    assert {action.stage for action in open_planner(no_options).plan().actions} == {"publish", "plots", "report"}
    figures += [cpu_seconds(DRY_RUN), cpu_seconds(["samerun", "status"])]
    print(f"{runs:>6,}" + "".join(f"{figure:>12.1f}" for figure in figures), flush=True)


def pruning(runs: int) -> None:
    ways = [
        Trajectory(lineage=Path("lineage").absolute(), steps=CHECKPOINTS, schedule=[(0, "constant", (rate,))])  # type: ignore[arg-type]
        for rate in range(1, runs + 1)
    ]
    for trajectory in ways:
        claim = Claim(trajectory=trajectory, checkpoint=Retention())
        write_text(trajectory.lineage / "claims" / f"{trajectory.key}.json", claim.model_dump_json())
        moments = [time.process_time() for _ in train(claim, ranks=1, every=1)]
    started = time.process_time()
    prune(claim)
    first, later = time.process_time() - started, (moments[-1] - moments[-101]) / 100
    print(
        f"{runs} run(s) of {CHECKPOINTS:,} checkpoints: a commit and its pruning {later:.3f}, a job's first {first:.3f}"
    )


if __name__ == "__main__":
    print(f"{'runs':>6}{'new: -n':>12}{'status':>12}{'done: -n':>12}{'status':>12}")
    for measure, size in [(sweep, 10), (sweep, 100), (sweep, 1000), (pruning, 1), (pruning, 10)]:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            measure(size)
