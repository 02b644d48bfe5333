"""The files under results/NAME/runs."""

import csv
import io
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from training.results.manifest import FORMAT, build_manifest
from training.results.tables import EVALUATIONS, evaluation_rows, step_rows, text_samples
from training.spec import EXPORT_SUMMARY, RunSpec
from training.store.files import committing, read_json, remove, write_json, write_text
from training.store.states import METRICS, NORMS


def publish(specs: list[RunSpec], swept: list[str]) -> None:
    """Writes what is known so far, so it also serves runs in progress."""
    results, names = specs[0].results, [spec.name for spec in specs]
    forget_receipts(results, "publish", "plots", "report")
    for name in set(read_json(results / "experiment.json", {}).get("runs", [])) - set(names):
        remove(results / "runs" / name)
    for spec in specs:
        _publish_run(spec, results / "runs" / spec.name)
    write_json(results / "experiment.json", {"format": FORMAT, "name": results.name, "runs": names, "swept": swept})


def forget_receipts(results: Path, *stages: str) -> None:
    """Fixed names are about to be written over, so no earlier receipt may vouch for them."""
    for stage in stages:
        for receipt in (results / ".receipts" / stage).glob("[!.]*"):
            receipt.unlink(missing_ok=True)


def _publish_run(spec: RunSpec, folder: Path) -> None:
    _write_table(folder / "metrics.csv", METRICS, step_rows(spec, "metrics.csv"))
    _write_table(
        folder / "evaluations.csv", EVALUATIONS, ([row[key] for key in EVALUATIONS] for row in evaluation_rows(spec))
    )
    for optional in ("norms.csv", "samples.json"):
        (folder / optional).unlink(missing_ok=True)
    if norms := list(step_rows(spec, "norms.csv")):
        _write_table(folder / "norms.csv", NORMS, norms)
    if samples := text_samples(spec):
        write_json(folder / "samples.json", samples)
    _mirror(spec.job.folder / "monitor", folder / "monitor")
    # A model can be huge, so it is copied only if it is another one.
    stamp, origin = folder / "model" / EXPORT_SUMMARY, spec.export / EXPORT_SUMMARY
    if not (stamp.exists() and origin.exists() and stamp.stat().st_mtime_ns == origin.stat().st_mtime_ns):
        _mirror(spec.export, folder / "model")
    logs = folder / "logs"
    logs.unlink(missing_ok=True)
    if (spec.job.folder / "attempts").exists():
        logs.symlink_to(os.path.relpath((spec.job.folder / "attempts").resolve(), folder.resolve()))
    write_json(folder / "manifest.json", build_manifest(spec))


def _mirror(source: Path, target: Path) -> None:
    remove(target)
    if source.exists():
        with committing(target) as draft:
            shutil.copytree(source, draft, dirs_exist_ok=True)


def _write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(rows)
    write_text(path, text.getvalue())
