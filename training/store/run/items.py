"""The score of each validation document and task item at a run's last step, for comparing two runs item by item."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from training.store.run.inventory import Inventory
from training.store.run.spec import RunSpec

ITEMS = "items.csv"
SEEN = "seen.json"  # in the entry of a check: the documents that do not count, since training sees them
ITEM_COLUMNS = ("step", "source", "item", "metric", "value", "tokens", "bytes", "text")


def items_key(evaluation_key: str) -> str:
    """They lie beside their evaluation, which each plan reads and which therefore stays small."""
    return f"{evaluation_key}-items"


def keeps_items(spec: RunSpec, step: int) -> bool:
    """Where this run ends, or another that shares its steps may."""
    return step == spec.trajectory.steps or step in spec.claim.branches


def on_one_line(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def as_cell(text: str) -> str:
    """Such that no spreadsheet takes it for a formula."""
    text = on_one_line(text)
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def item_rows(run: Inventory, step: int | None = None) -> list[dict[str, Any]]:
    """By default of the last evaluated step. With those that were measured when the run had other sources or tasks."""
    if not (steps := [step for step, split in run.evaluations if split == "validation"]):
        return []
    key, step = run.spec.evaluation_keys["validation"], step or max(steps)
    found, wanted = dict(run.result(step, items_key(key)) or {}), run.spec.validations.get(key, {})
    for other, covered in run.other_validations.items():
        if other == key or not (same := {name for name, _ in wanted.items() & covered.items()}):
            continue
        found = {
            name: rows for name, rows in (run.result(step, items_key(other)) or {}).items() if name in same
        } | found
    distinct = {(row["source"], row["metric"], n): row for rows in found.values() for n, row in _numbered(rows)}
    return [{"step": step} | distinct[place] for place in sorted(distinct)]


def _numbered(rows: list[dict[str, Any]]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Within their source and metric."""
    counts = Counter[tuple[str, str]]()
    for row in rows:
        counts[row["source"], row["metric"]] += 1
        yield counts[row["source"], row["metric"]], row
