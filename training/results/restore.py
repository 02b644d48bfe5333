"""Puts back what the store has lost and the result files still hold. They often lie on a safer disk than it does."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from training.errors import notify
from training.settings.data import Data
from training.settings.evaluation import Evaluation
from training.store.checkpoints import COLUMNS, format_table, read_rows
from training.store.entries import SEAL, committing, discard_damaged_files, is_whole
from training.store.files import read_checked_json, read_json, write_checked_json, write_text
from training.store.ranking import METHOD, overall
from training.store.run.inventory import Inventory
from training.store.run.items import ITEMS, items_key
from training.store.run.spec import RunSpec
from training.store.run.tables import to_number

Repair = tuple[Path, Callable[[], None]]


def restore(specs: list[RunSpec]) -> None:
    for spec in specs:
        restored = dict(repairs(Inventory(spec), thorough=True))
        for repair in restored.values():
            repair()
        if restored:
            notify(f"run {spec.name}: {len(restored)} lost file(s) of the store were put back from {spec.results}")


def repairs(run: Inventory, *, thorough: bool = False) -> Iterator[Repair]:
    """Each lost file that can be put back, and the function that does it."""
    lacks_export, lost_items = run.final and not run.is_exported, _lost_items(run, thorough=thorough)
    if not (run.lost_stretches or run.gaps or lacks_export or lost_items):
        return
    folder = run.spec.results / "runs" / run.spec.name
    manifest = read_checked_json(folder / "manifest.json")
    if not (manifest and _is_of_this_run(manifest, run)):
        return
    yield from _tables(run, folder, manifest["step"])
    yield from _evaluations(run, folder, manifest)
    yield from _items(run, folder, manifest, lost_items) if lost_items else ()
    is_same_export = manifest.get("stored_as", {}).get("export") == run.spec.export_key
    if lacks_export and run.export and is_same_export and is_whole(folder / "model"):
        yield run.export, partial(_copy_model, folder / "model", run.export)


def _is_of_this_run(manifest: dict[str, Any], run: Inventory) -> bool:
    if "stored_as" in manifest:
        names = {"/".join(each.folder.parts[-4:]) for each in run.chain.checkpoints}
        return manifest["stored_as"]["checkpoint"] in names
    # A manifest in format 1 names the run and its code, but not the checkpoint.
    theirs, ours = manifest["fingerprints"], run.spec.provenance["fingerprints"]
    is_format_1 = run.final is not None and run.final.is_format_1 and manifest["state"] == "finished"
    return is_format_1 and (theirs["run"], theirs["code"]) == (ours["run"], ours["code"])


def _tables(run: Inventory, folder: Path, published_steps: int) -> Iterator[Repair]:
    for name in COLUMNS:
        lost = [stretch for stretch in run.lost_stretches if stretch.table(name) is None]
        by_step = defaultdict(list)
        for row in read_rows(folder, name) if lost else []:
            by_step[row["step"]].append(row)
        for after, checkpoint in lost:
            rows = [row for step in range(after + 1, checkpoint.step + 1) for row in by_step.get(str(step), [])]
            # Steps that were taken over from a run with another objective have other columns.
            rows = [{column: cell for column, cell in row.items() if cell} for row in rows]
            text = format_table(name, rows, header=not checkpoint.is_format_1)
            if checkpoint.step <= published_steps and checkpoint.fits(name, text.encode(), after):
                yield checkpoint.folder / name, partial(write_text, checkpoint.folder / name, text)


def _evaluations(run: Inventory, folder: Path, manifest: dict[str, Any]) -> Iterator[Repair]:
    spec, published = run.spec, defaultdict(list)
    for row in read_rows(folder, "evaluations.csv") if run.gaps else []:
        published[int(row.pop("step")), row.pop("split")].append(row | {"value": to_number(row["value"])})
    keys = manifest["stored_as"]["evaluations"] if "stored_as" in manifest else _released_keys(manifest, spec)
    earlier = {(each["step"], each["split"]): each["code"] for each in manifest.get("earlier_evaluations", [])}
    for step, split in run.gaps:
        known = [each.get(split) for each in (spec.evaluation_keys, *spec.earlier_evaluation_keys.values())]
        code, results, rows = earlier.get((step, split)), run.results_at(step), published.get((step, split))
        key = spec.earlier_evaluation_keys.get(code, {}).get(split) if code else keys.get(split)
        is_whole_one = [step, split] not in manifest.get("incomplete_evaluations", [])
        if rows and results and key and keys.get(split) in known and is_whole_one:
            method = METHOD if "incomplete_evaluations" in manifest else {}
            content = {"loss": overall({"rows": rows}), "rows": rows} | method
            samples = read_json(folder / "samples.json", []) if split == "validation" else []
            content["samples"] = [sample for sample in samples if sample.pop("step") == step]
            yield results / f"{key}.json", partial(write_checked_json, results / f"{key}.json", content)


def _lost_items(run: Inventory, *, thorough: bool) -> Path | None:
    """The file is large, so a plan only looks whether it is there."""
    spec, key = run.spec, run.spec.evaluation_keys.get("validation")
    if not (run.final and key):
        return None
    file = run.final.result(items_key(key))
    is_there = read_checked_json(file) is not None if thorough else file.exists() and file.stat().st_size
    if is_there or not (spec.results / "runs" / spec.name / ITEMS).exists():
        return None
    # The table may come from an evaluation with other sources, and then this file need never have been written.
    return None if set(run.final.results.glob(f"{items_key('*')}.json")) - {file} else file


def _items(run: Inventory, folder: Path, manifest: dict[str, Any], file: Path) -> Iterator[Repair]:
    if manifest.get("stored_as", {}).get("evaluations") == run.spec.evaluation_keys:
        found = defaultdict(list)
        for row in read_rows(folder, ITEMS):
            if row.pop("step") == str(run.spec.trajectory.steps):
                found[row["source"]].append(row)
        if found:
            yield file, partial(write_checked_json, file, found)


def _released_keys(manifest: dict[str, Any], spec: RunSpec) -> dict:
    """A manifest in format 1 has no keys, so its evaluations count if all that goes into them is the same."""
    then, now = manifest["config"], spec.settings  # read as settings, which gives the newer keys their defaults
    same_settings = all(
        kind(**then[key]).identity() == getattr(now, key).identity()
        for key, kind in (("evaluation", Evaluation), ("data", Data))
    )
    same_data = manifest["fingerprints"]["data"] == spec.provenance["fingerprints"]["data"]
    return spec.evaluation_keys if same_settings and same_data else {}


def _copy_model(model: Path, export: Path) -> None:
    if not discard_damaged_files(model):
        with committing(export) as draft:
            shutil.copytree(model, draft, dirs_exist_ok=True, ignore=shutil.ignore_patterns(SEAL))
