"""Kills a run at random moments, on changing numbers of ranks, and compares its weights with an undisturbed run's.

python -m benchmarks.chaos [--kills 100] [--seed 0] [--max-ranks 3]
"""

import argparse
import contextlib
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.variations import planner_for
from training.launch import jobs
from training.plan.direct import PREPARATION, run_directly
from training.results.tables import step_rows
from training.spec import EXPORT_SUMMARY, RunSpec
from training.store.files import read_json

STEPS_PER_KILL = 15
# A checkpoint at nearly every step, so that most kills land in some phase of a save.
SETTINGS = {
    "model.architecture": "gpt2",
    "model.settings": {"n_embd": 18, "n_layer": 1, "n_head": 2},
    "tokenizer.train.vocab_size": 300,
    "data.sequence_length": 16,
    "train.global_batch_size": 8,
    "train.micro_batch_size": 2,
    "checkpoint": {"every_steps": 2, "keep_last": 1},
    "evaluation": {"every_steps": None, "at_start": False, "samples": 4},
    "resources.max_restarts": 0,
}


def outcome(overrides: dict) -> tuple[str, list[list[str]]]:
    [spec] = run_directly(planner_for(overrides), (*PREPARATION, "train", "export")).specs
    return read_json(spec.export / EXPORT_SUMMARY)["weights_digest"], [
        row[:4] for row in step_rows(spec, "metrics.csv")
    ]


def kill_once(overrides: dict, chance: random.Random) -> str:
    planner = planner_for(overrides)
    [spec] = run_directly(planner, PREPARATION).specs
    known, resumed_at = len(spec.job.attempts()), spec.trajectory.resume_step()
    supervisor = int(jobs.submit(spec, planner.folder / "runs" / "main.json", "local", again=False))
    moment = chance.choices(["start-up", "training"], [1, 9])[0]
    steps = chance.randrange(STEPS_PER_KILL // 2)
    while len(attempts := spec.job.attempts()) == known or not attempts[known].note("processes"):
        time.sleep(0.01)
    while moment == "training" and not _has_trained(spec, known, resumed_at + steps):
        time.sleep(0.005)
    time.sleep(chance.uniform(0, 3 if moment == "start-up" else 0.05))

    committed = spec.trajectory.resume_step()
    victim = chance.choice(["one rank", "all processes"])
    spec.job.failure.write_text("no restart: the next job is to have other ranks")
    if victim == "one rank":
        os.kill(chance.choice(attempts[known].note("processes")["pids"]), signal.SIGKILL)
    else:
        os.killpg(supervisor, signal.SIGKILL)
    while jobs.is_alive(spec.job):
        time.sleep(0.05)
    if spec.trajectory.resume_step() < committed:
        sys.exit(f"the checkpoint of step {committed} was lost")
    return f"{victim} during {moment}"


def _has_trained(spec: RunSpec, attempt: int, step: int) -> bool:
    if not jobs.is_alive(spec.job):
        sys.exit(f"the job ended before it could be killed; see {spec.job.folder}")
    return bool(spec.job.attempts()[attempt].note("progress")) and spec.trajectory.resume_step() >= step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-ranks", type=int, default=3, choices=range(1, 5))
    arguments = parser.parse_args()
    chance, kills = random.Random(arguments.seed), Counter[str]()
    settings = SETTINGS | {"train.steps": STEPS_PER_KILL * arguments.kills + 50}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for number in range(1, arguments.kills + 1):
            ranks = chance.randint(1, arguments.max_ranks)
            kill = kill_once(settings | {"resources.devices_per_node": ranks}, chance)
            kills[kill] += 1
            print(f"kill {number}: {kill}, on {ranks} rank(s)", flush=True)
        settings["resources.devices_per_node"] = 1
        disturbed = outcome(settings)
        undisturbed = outcome(settings | {"store": str(Path(folder, "undisturbed")), "checkpoint.every_steps": None})
    print(f"{dict(kills)}\nkilled:      {disturbed[0]}\nundisturbed: {undisturbed[0]}")
    if disturbed != undisturbed:
        sys.exit("the weights or the metrics differ")
    print(f"The same weights, and the same {len(disturbed[1])} rows of metrics.")


if __name__ == "__main__":
    main()
