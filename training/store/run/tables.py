"""A run's metrics and evaluations as rows."""

from collections.abc import Iterator
from typing import Any

from training.store.checkpoints import PROBES, Row, read_rows
from training.store.replays import probed
from training.store.run.inventory import Inventory
from training.store.run.spec import multiples


def step_rows(run: Inventory, table: str, after: int = 0) -> Iterator[Row]:
    """The committed rows of a table such as `metrics.csv`, then those that a live attempt has written since."""
    yield from run.chain.rows(table, after)
    committed = max(run.chain.head.step if run.chain.head else 0, after)
    for attempt in run.spec.job.attempts()[-1:]:
        for draft in sorted(attempt.staging.glob("*/")):
            yield from (row for row in read_rows(draft, table) if int(row["step"]) > committed)


def probe_rows(run: Inventory) -> list[Row]:
    """Those of training and of replays, in the order in which a run with all its probes would have written them."""
    rows = {(int(row["step"]), row["name"]): row for row in step_rows(run, PROBES)}
    for step, _, values in probed(run.chain):
        for name, value in values.items():
            rows.setdefault((step, name), {"step": str(step), "name": name, "value": repr(value)})
    probes = list(run.spec.probes)
    places = {name: next((n for n, probe in enumerate(probes) if _is_of(probe, name)), -1) for _, name in rows}
    return [rows[key] for key in sorted(rows, key=lambda key: (key[0], places[key[1]]))]


def unprobed_steps(run: Inventory) -> dict[str, list[int]]:
    """By probe, the committed steps at which it is due and has not been called."""
    spec, head = run.spec, run.chain.head
    if not (head and (working := [name for name in spec.probes if not spec.probe_failure(name).exists()])):
        return {}
    rows, missing = list(run.chain.rows(PROBES)), {}
    for name in working:
        called = {int(row["step"]) for row in rows if _is_of(name, row["name"])}
        called |= {step for step, probe, _ in probed(run.chain) if probe == name}
        due = multiples(spec.settings.monitor.probes[name].every_steps, spec.trajectory.start, run.last_step + 1)
        missing[name] = [step for step in due if step not in called]
    return {name: steps for name, steps in missing.items() if steps}


def _is_of(probe: str, value_name: str) -> bool:
    return f"{value_name}.".startswith(f"{probe}.")


def evaluation_rows(run: Inventory) -> list[dict[str, Any]]:
    found = {point: evaluation.content["rows"] for point, evaluation in run.evaluations.items()}
    for step in (step for step, split in run.gaps if split == "validation"):
        before = run.measured_before(step, even_if_outdated=True)
        found[step, "validation"] = [*before.rows, *(row for rows in before.tasks.values() for row in rows)]
    return [{"step": step, "split": split} | row for step, split in run.points for row in found.get((step, split), [])]


def text_samples(run: Inventory) -> list[dict[str, Any]]:
    return [
        {"step": step} | sample
        for (step, _), evaluation in run.evaluations.items()
        for sample in evaluation.content.get("samples", [])
    ]


def to_number(cell: str) -> float:
    return int(cell) if cell.isdigit() else float(cell)
