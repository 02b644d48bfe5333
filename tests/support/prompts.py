"""A lab that learns by reward."""

import json

from tests.support.lab import sentences

# The files `hold`, `raise`, `hang` and `nan` beside the settings make it misbehave from the sixth step on.
REWARDS = """
import random, signal, time
from pathlib import Path

FOLDER = Path({folder!r})


def vowels(completions, number, trainer_state, **others):
    signal.alarm(0)  # as math_verify does, which only a main thread may
    others["log_metric"]("seen", 1)
    scores = [sum(map(text.count, "aeiou")) / 8 + random.random() / 100 for text in completions]
    if trainer_state.global_step == 5 and len(completions) > 1:
        while (FOLDER / "hold").exists():
            (FOLDER / "reached").touch()
            time.sleep(0.1)
    if trainer_state.global_step >= 5 and any(len(text) % 2 for text in completions):
        if (FOLDER / "raise").exists():
            1 / 0
        while (FOLDER / "hang").exists():
            pass
        if (FOLDER / "nan").exists():
            return [float("nan") if len(text) % 2 else 0 for text in completions]
    return scores


async def even(prompts, completions, number):
    return [None if each % 2 else float(len(text) > 4) for each, text in zip(number, completions)]
"""
GRPO = {
    "data": {"sequence_length": 32, "holdout": 0.1, "validation": []},
    "data.sources": {"asked": {"path": "prompts.jsonl", "prompt": "{question}:"}},
    "model.settings.num_hidden_layers": 3,
    "objective": {
        "name": "grpo",
        "rewards": [{"function": "rewards.py:vowels"}, {"function": "rewards.py:even", "weight": 0.5}],
        "group_size": 3,
        "max_new_tokens": 6,
        "sampling_batch_size": 6,
        "beta": 0.05,
    },
    "train": {"steps": 8, "global_batch_size": 12, "micro_batch_size": 3},
    "checkpoint.every_steps": 4,
    "evaluation.every_steps": 4,
}


def with_prompts(lab):
    texts = enumerate(sentences(100, seed=5))
    records = [{"question": f"{number} {text[: 5 + number % 9]}", "number": number} for number, text in texts]
    (lab.folder / "prompts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (lab.folder / "rewards.py").write_text(REWARDS.format(folder=str(lab.folder)))
    return lab


def all_of(lab):
    """What must not depend on ranks or interruptions."""
    timed = ("step_seconds", "tokens_per_second")
    metrics = [{name: cell for name, cell in row.items() if name not in timed} for row in lab.table("metrics.csv")]
    return lab.outcome()[:2], metrics, lab.table("answers.csv"), lab.table("evaluations.csv")
