"""The study of three cooldowns, which runs both locally and on Slurm."""

from training.store.attempts import Attempt

WSD = {"schedule": {"name": "wsd", "warmup_steps": 5, "cooldown_steps": 20}, "train.micro_batch_size": 6}
COOLDOWNS = WSD | {"sweep": {"train.steps": [100, 200, 400]}}


def steps_executed(lab):
    attempts = map(Attempt, lab.store.glob("runs/*/*/jobs/*/attempts/*"))
    return sum(attempt.note("progress")["step"] - attempt.note("setup")["step"] for attempt in attempts)


def trained_alone(new_lab, steps):
    lab = new_lab(WSD | {"train.steps": steps})
    lab.run_to_results()
    return lab.outcome()
