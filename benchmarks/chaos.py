"""Kills a run at random moments, on changing numbers of ranks, and compares its weights with an undisturbed run's.

python -m benchmarks.chaos [--kills 100] [--seed 0] [--max-ranks 3]
"""

import argparse
import contextlib
import itertools
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Generator
from pathlib import Path

from benchmarks.variations import planner_for
from training.launch import jobs
from training.plan.actions import PREPARATION
from training.plan.without_snakemake import run_without_snakemake
from training.store.checkpoints import METRICS
from training.store.run.inventory import Inventory

STEPS_PER_KILL = 12
# A checkpoint at nearly every step, so that many kills land in some phase of a save.
SETTINGS = {
    "model.architecture": "gpt2",
    "model.settings": {"n_embd": 18, "n_layer": 1, "n_head": 2},
    "tokenizer.train.vocab_size": 300,
    "data.sequence_length": 16,
    "train.global_batch_size": 8,
    "train.micro_batch_size": 2,
    "checkpoint.every_steps": 2,
    "checkpoint.keep_last": 1,
    "evaluation": {"every_steps": None, "at_start": False, "samples": 4},
    "resources.max_restarts": 100,
}


def outcome(overrides: dict) -> tuple[str, list[list[str]]]:
    [spec] = run_without_snakemake(planner_for(overrides), (*PREPARATION, "train", "export")).specs
    run = Inventory(spec)
    rows = [[row[column] for column in ("step", "loss", "lr", "grad_norm")] for row in run.chain.rows(METRICS)]
    return run.export_summary["weights_digest"], rows


def kill_job(overrides: dict, chance: random.Random) -> Generator[str, None, None]:
    """Starts a job and kills single ranks, from which it recovers by itself, until all its processes are killed."""
    planner = planner_for(overrides)
    [spec] = run_without_snakemake(planner, PREPARATION).specs
    job, trajectory, known = spec.job, spec.trajectory, len(spec.job.attempts())
    supervisor = int(jobs.submit(spec, planner.folder / "runs" / "main.json", "local", again=False))

    def wait_until(condition: Callable[[], object]) -> None:
        while not condition():
            if not jobs.is_alive(job):
                sys.exit(f"the job ended before it could be killed; see {job.folder}")
            time.sleep(0.02)

    try:
        for number in itertools.count(known):
            wait_until(lambda: [attempt for attempt in job.attempts()[number:] if attempt.note("processes")])  # noqa: B023
            attempt, moment = job.attempts()[number], chance.choices(["start-up", "training"], [1, 6])[0]
            goal = trajectory.resume_step() + chance.randrange(STEPS_PER_KILL // 3)
            if moment == "training":
                wait_until(lambda: attempt.note("progress") and trajectory.resume_step() >= goal)  # noqa: B023
            time.sleep(chance.uniform(0, 0.5 if moment == "start-up" else 0.1))
            committed, whole_job = trajectory.resume_step(), chance.random() < 0.25
            if whole_job:
                os.killpg(supervisor, signal.SIGKILL)
            else:
                os.kill(chance.choice(attempt.note("processes")["pids"]), signal.SIGKILL)
            wait_until(lambda: whole_job or attempt.fenced)  # noqa: B023
            if trajectory.resume_step() < committed:
                sys.exit(f"the checkpoint of step {committed} was lost")
            yield f"{'all processes' if whole_job else 'one rank'} during {moment}"
            if whole_job:
                return
    finally:
        jobs.stop([job])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-ranks", type=int, default=4, choices=range(2, 5))
    arguments = parser.parse_args()
    chance, kills = random.Random(arguments.seed), Counter[str]()
    settings = SETTINGS | {"train.steps": STEPS_PER_KILL * arguments.kills + 50}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        ranks = 1
        while kills.total() < arguments.kills:
            ranks = chance.choice([count for count in range(1, arguments.max_ranks + 1) if count != ranks])
            with contextlib.closing(kill_job(settings | {"resources.devices_per_node": ranks}, chance)) as killing:
                for kill in itertools.islice(killing, arguments.kills - kills.total()):
                    kills[kill] += 1
                    print(f"kill {kills.total()}: {kill}, on {ranks} rank(s)", flush=True)
        settings["resources.devices_per_node"] = 1
        disturbed = outcome(settings)
        undisturbed = outcome(settings | {"store": str(Path(folder, "undisturbed")), "checkpoint.every_steps": None})
    print(f"{dict(kills)}\nkilled:      {disturbed[0]}\nundisturbed: {undisturbed[0]}")
    if disturbed != undisturbed:
        sys.exit("the weights or the metrics differ")
    print(f"The same weights, and the same {len(disturbed[1])} rows of metrics.")


if __name__ == "__main__":
    main()
