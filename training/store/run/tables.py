"""A run's metrics and evaluations as rows."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from training.store.checkpoints import Row, parse_rows
from training.store.run.inventory import Inventory


def step_rows(run: Inventory, table: str) -> Iterator[Row]:
    """The committed rows of a table such as `metrics.csv`, then those that a live attempt has written since."""
    yield from run.chain.rows(table)
    committed = run.chain.head.step if run.chain.head else 0
    for attempt in run.spec.job.attempts()[-1:]:
        for draft in [] if attempt.fenced else sorted(attempt.staging.glob(f"*/{table}")):
            with suppress(FileNotFoundError):  # it is being committed
                yield from (row for row in parse_rows(table, draft.read_bytes()) if int(row["step"]) > committed)


def evaluation_rows(run: Inventory) -> list[dict[str, Any]]:
    found = {point: evaluation.content["rows"] for point, evaluation in run.evaluations.items()}
    found |= {(step, split): run.rows_from_other_validations(step) for step, split in run.gaps if split == "validation"}
    return [{"step": step, "split": split} | row for step, split in run.points for row in found.get((step, split), [])]


def text_samples(run: Inventory) -> list[dict[str, Any]]:
    return [
        {"step": step} | sample
        for (step, _), evaluation in run.evaluations.items()
        for sample in evaluation.content.get("samples", [])
    ]


def to_number(cell: str) -> float:
    return int(cell) if cell.isdigit() else float(cell)
