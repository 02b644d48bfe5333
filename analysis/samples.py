"""What the models have written: continuations of fixed prompts, and under grpo the answers that were trained on."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from analysis.results import Run, read_table

# A study of many runs shows fewer steps of each, which bounds the report's size.
MOST_STEPS, TEXTS_PER_PROMPT, RUNS_WITH_ANSWERS = 8, 200, 12
ANSWERS = {"step": "int64", "group": "int64", "reward": "double", "cut_off": "int64"}
ANSWERS |= {"prompt": "string", "answer": "string"}


class Text(NamedTuple):
    run: str
    step: int
    text: str


def samples_by_prompt(runs: list[Run]) -> dict[str, list[list[Text]]]:
    """Each run's latest text, then each one's text before that, and so on."""
    found: dict[str, dict[int, list[Text]]] = {}
    for run in runs:
        steps = _spread((sample["step"] for sample in run.samples), TEXTS_PER_PROMPT // len(runs))[::-1]
        for sample in run.samples:
            if sample["step"] in steps:
                rows = found.setdefault(sample["prompt"], {})
                rows.setdefault(steps.index(sample["step"]), []).append(Text(run.name, sample["step"], sample["text"]))
    return {prompt: [rows[age] for age in sorted(rows)] for prompt, rows in found.items()}


def answers_by_run(runs: list[Run]) -> dict[str, list[dict[str, Any]]]:
    """The first group of a few steps, latest first."""
    found: dict[str, list[dict[str, Any]]] = {}
    for run in [run for run in runs if run.is_rewarded][:RUNS_WITH_ANSWERS]:
        table = read_table(run.folder / "answers.csv", ANSWERS).query("group == 1")
        for step in _spread(table.step, MOST_STEPS)[::-1]:
            rows = table[table.step == step]
            answers = rows.assign(answer=rows.answer.map(json.loads)).sort_values("reward", ascending=False)
            group = {"step": step, "prompt": json.loads(rows.prompt.iloc[0]), "answers": answers.to_dict("records")}
            found.setdefault(run.name, []).append(group)
    return found


def _spread(steps: Iterable[int], count: int) -> list[int]:
    """At most so many, evenly, and always the last."""
    steps = sorted(set(steps))
    places = np.linspace(len(steps) - 1, 0, min(len(steps), np.clip(count, 1, MOST_STEPS)))
    return [steps[round(place)] for place in places[::-1]]
