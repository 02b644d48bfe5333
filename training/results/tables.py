"""A run's metrics and evaluations, read from the states on its way."""

from collections.abc import Iterator
from typing import Any

from training.spec import RunSpec
from training.store.files import read_json
from training.store.states import State, read_rows

EVALUATIONS = ("step", "split", "source", "metric", "value")


def history(spec: RunSpec) -> list[State]:
    states = spec.trajectory.states()
    return states[-1].history() if states else []


def step_rows(spec: RunSpec, table: str) -> Iterator[list[str]]:
    """The committed rows of `metrics.csv` or `norms.csv`, then those that a live attempt has written since."""
    states = history(spec)
    for state in states:
        yield from read_rows(state.folder / table)
    committed = states[-1].step if states else 0
    for attempt in spec.job.attempts()[-1:]:
        if not attempt.fenced:
            for draft in sorted(attempt.staging.glob(f"*/{table}")):
                yield from (row for row in read_rows(draft) if int(row[0]) > committed)


def evaluation_results(spec: RunSpec) -> Iterator[tuple[int, str, dict[str, Any]]]:
    for split, key in spec.evaluation_keys.items():
        for step in spec.evaluation_steps(split):
            if result := read_json(spec.trajectory.state(step).result(key)):
                yield step, split, result


def evaluation_rows(spec: RunSpec) -> list[dict[str, Any]]:
    return [
        {"step": step, "split": split} | row
        for step, split, result in evaluation_results(spec)
        for row in result["rows"]
    ]


def text_samples(spec: RunSpec) -> list[dict[str, Any]]:
    return [
        {"step": step} | sample for step, _, result in evaluation_results(spec) for sample in result.get("samples", [])
    ]
