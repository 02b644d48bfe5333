"""Whether `rollback`, with its default thresholds, saves a poisoned run and leaves healthy runs alone.

python -m benchmarks.spikes poisoned
python -m benchmarks.spikes healthy [--text FILE]
"""

import argparse
import contextlib
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.variations import planner_for
from experiments.poisoned_text import POISONED_STEPS, SETTINGS, write_poisoned_text
from training.launch import jobs
from training.launch.devices import settle_devices
from training.plan.actions import PREPARATION
from training.plan.code import ASSETS
from training.plan.plan import Planner
from training.plan.without_snakemake import run_without_snakemake
from training.results.manifest import build_manifest
from training.settings.experiment import load_experiment
from training.settings.rollback import FEWEST_EARLIER_LOSSES, Rollback
from training.store.checkpoints import METRICS
from training.store.run.inventory import Inventory

HEALTHY = {
    "rollback": {"max_times": 3},
    "tokenizer.train.vocab_size": 512,
    "data.sequence_length": 64,
    "data.holdout": 0,
    "model.settings": {"hidden_size": 48, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4},
    "train": {"steps": 300, "global_batch_size": 4, "micro_batch_size": 4},  # a small batch has a noisy loss
    "checkpoint.every_steps": None,
    "resources.devices_per_node": 1,
    "resources.max_parallel_runs": 1,
    "sweep": {"seed": [1, 2], "optimizer.lr": [3e-4, 1e-3, 3e-3, 1e-2, 3e-2]},
}


def healthy(text: Path | None) -> None:
    data = {"data.sources": {"text": {"path": str(text), "document": "paragraph"}}} if text else {}
    specs = run_without_snakemake(planner_for(HEALTHY | data), (*PREPARATION, "train")).specs
    runs, rules = list(map(Inventory, specs)), Rollback()
    for run in runs:
        losses = [float(row["loss"]) for row in run.chain.rows(METRICS)]
        rise = max(
            min(losses[first : first + rules.patience_steps]) - median(losses[:first][-rules.window_steps :])
            for first in range(FEWEST_EARLIER_LOSSES, len(losses) - rules.patience_steps + 1)
        )
        print(
            f"{run.spec.name}: {len(run.spec.trajectory.rollbacks)} rollbacks in {len(losses)} steps, loss from "
            f"{losses[0]:.2f} to {losses[-1]:.2f}, largest lasting rise {rise:.3f} (a spike needs {rules.min_rise})"
        )
    if any(run.spec.trajectory.rollbacks for run in runs):
        sys.exit("a healthy run was rolled back")


def poisoned() -> None:
    shutil.copy(ASSETS / "config.yaml", ".")
    write_poisoned_text()
    alone, rollbacks = _outcome({})
    skips = [skip for rollback in rollbacks for skip in rollback["skip_steps"]]
    by_hand, _ = _outcome({"store": "by-hand", "rollback": None, "data.skip_steps": skips})
    elsewhere = {"store": "preempted", "resources.devices_per_node": 3, "checkpoint.every_steps": 3}
    _preempt_around_the_spike(elsewhere)
    preempted, their_rollbacks = _outcome(elsewhere | {"resources.devices_per_node": 2})
    if not (rollbacks and rollbacks == their_rollbacks and alone == by_hand == preempted):
        sys.exit("the rollbacks, the weights or the metrics differ")
    print(f"The same weights, and the same {len(alone[1])} rows of metrics.")


def _planner(overrides: dict[str, Any]) -> Planner:
    return Planner(settle_devices(load_experiment([SETTINGS], overrides), "local"))


def _outcome(overrides: dict[str, Any]) -> tuple[tuple[str, list[list[str]]], list[dict[str, Any]]]:
    [spec] = run_without_snakemake(_planner(overrides), (*PREPARATION, "train", "export")).specs
    run = Inventory(spec)
    manifest = build_manifest(run)
    attempts = [
        [each[key] for key in ("ranks", "first_step", "last_step", "reason")] for each in manifest["allocations"]
    ]
    print(f"{overrides}\n  weights {manifest['weights_digest']}\n  {manifest['rollbacks']}\n  attempts {attempts}")
    rows = [[row[column] for column in ("step", "batch", "loss", "grad_norm")] for row in run.chain.rows(METRICS)]
    return (manifest["weights_digest"], rows), manifest["rollbacks"]


def _preempt_around_the_spike(overrides: dict[str, Any]) -> None:
    """A warning in the middle of the spike, a kill while the run goes back, and a stop once it is on its new way."""
    planner = _planner(overrides)
    [spec] = run_without_snakemake(planner, PREPARATION).specs
    jobs.submit(spec, planner.folder / "runs" / "main.json", "local", again=False)

    def once(condition: Callable[[], object], number: signal.Signals) -> None:
        while not condition():
            if not jobs.is_alive(spec.job):
                sys.exit(f"the job ended too early; see {spec.job.folder}")
            time.sleep(0.05)
        os.kill(spec.job.attempts()[-1].note("processes")["pids"][1], number)

    try:
        once(lambda: spec.trajectory.resume_step() >= POISONED_STEPS[0], signal.SIGUSR2)
        once(lambda: spec.current().trajectory.rollbacks, signal.SIGKILL)
        once(lambda: spec.current().trajectory.resume_step() >= POISONED_STEPS[0], signal.SIGINT)
    finally:
        jobs.stop([spec.job])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=("poisoned", "healthy"))
    parser.add_argument("--text", type=lambda name: Path(name).absolute(), help="default: Python's documentation")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        poisoned() if arguments.which == "poisoned" else healthy(arguments.text)


if __name__ == "__main__":
    main()
