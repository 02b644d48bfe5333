"""The files under results/NAME/runs."""

import os
import shutil
from pathlib import Path

from training.errors import UserError, notify
from training.fingerprint import fingerprint
from training.results.last_copies import rescue_last_copy, would_replace_more
from training.results.manifest import FORMAT, build_manifest
from training.results.restore import restore
from training.results.shortfalls import remarks, shortfalls
from training.results.status import run_status
from training.store.checkpoints import COLUMNS, METRICS, PROBES, format_rows, format_table
from training.store.entries import SEAL, committing, discard_damaged_files, is_whole
from training.store.files import names_in, read_checked_json, remove, write_json, write_text
from training.store.model_files import point_to_own_base
from training.store.replays import probed
from training.store.run.inventory import Inventory
from training.store.run.items import ITEM_COLUMNS, ITEMS, item_rows
from training.store.run.spec import EXPORT_SUMMARY, RunSpec
from training.store.run.tables import evaluation_rows, probe_rows, step_rows, text_samples
from training.trainer.rollback import account

EVALUATION_COLUMNS = ("step", "split", "source", "metric", "value")
CURATION_COLUMNS = ("source", "step", "documents_in", "documents_removed")
ALONE = ".published-alone.json"
IN_PROGRESS = "in-progress"
RECEIPTS = ".stages"


def result_tables(run: Inventory) -> dict[str, str | None]:
    """The text of each table in a run's folder of results. None for one that this run does not have."""
    tables: dict[str, str | None] = {"evaluations.csv": format_rows(EVALUATION_COLUMNS, evaluation_rows(run))}
    for name in COLUMNS:
        rows = probe_rows(run) if name == PROBES else list(step_rows(run, name))
        tables[name] = format_table(name, rows) if rows or name == METRICS else None
    tables[ITEMS] = format_rows(ITEM_COLUMNS, items) if (items := item_rows(run)) else None
    if check := run.spec.checked():
        tables["curation.csv"] = format_rows(CURATION_COLUMNS, check["curation"]) if check.get("curation") else None
    return tables | account.result_table(run.spec.trajectory)


def publish_planned(runs: list[Path], swept: list[str]) -> None:
    publish([RunSpec.read(run) for run in runs], swept)


def publish(specs: list[RunSpec], swept: list[str]) -> Path:
    """Writes what is known so far, and returns into which folder. Runs in progress never replace finished ones."""
    results, names = specs[0].results, [spec.name for spec in specs]
    restore(specs)  # the files that are about to be written over may be the last copy of something
    runs = [Inventory(spec) for spec in specs]
    index = {"format": FORMAT, "name": results.name, "runs": names, "swept": swept, "contents": contents(runs)}
    index["store"] = specs[0].settings.store  # not in the manifests, which get passed on
    if any(map(would_replace_more, runs)):
        for run in runs:
            _publish_run(run, results / IN_PROGRESS / "runs" / run.spec.name, with_model=False)
        write_json(results / IN_PROGRESS / "experiment.json", index)
        return results / IN_PROGRESS
    forget_receipts(results, "publish", "plots", "report")
    before = {*(read_checked_json(results / "experiment.json") or {}).get("runs", []), *published_alone(results)}
    for name in before - set(names):
        rescue_last_copy(results / "runs" / name, specs[0].store)
        remove(results / "runs" / name)
    (results / ALONE).unlink(missing_ok=True)
    for run in runs:
        _publish_run(run, results / "runs" / run.spec.name)
    write_json(results / "experiment.json", index)
    remove(results / IN_PROGRESS)
    return results


def publish_alone(run: Path, key: str, for_model: bool) -> None:
    """Writes the folder of one run. `key` stands for its settings."""
    spec = RunSpec.read(run)
    restore([spec])
    stored, others = Inventory(spec), published_alone(spec.results)
    if not would_replace_more(stored):
        write_json(spec.results / ALONE, {"runs": others | {spec.name: None}})
        _publish_run(stored, spec.results / "runs" / spec.name)
        write_json(spec.results / ALONE, {"runs": others | {spec.name: [key, contents([stored])]}})
    if for_model and not stored.is_exported:
        status = run_status(stored)
        raise UserError(f"run {spec.name} has no model, since its state is `{status['state']}`. {status['message']}")


def published_alone(results: Path) -> dict[str, list[str] | None]:
    """The runs whose folders were written since the whole experiment's were, with what each is of."""
    return (read_checked_json(results / ALONE) or {}).get("runs", {})


def holds_run(run: Inventory) -> bool:
    """Whether its folder has all its files, of whichever settings."""
    folder = run.spec.results / "runs" / run.spec.name
    has_tables = {"metrics.csv", "evaluations.csv", "manifest.json"} <= set(names_in(folder))
    return has_tables and (not run.is_exported or is_whole(folder / "model"))


def holds_model(target: Path, export: Path | None) -> bool:
    return _is_copy_of(export, target) and is_whole(target)


def contents(runs: list[Inventory]) -> str:
    """Changes whenever the store has come to hold more or less of these runs."""
    return fingerprint(
        [
            [
                run.chain.head and run.chain.head.name,
                [[point, evaluation.earlier_code] for point, evaluation in run.evaluations.items()],
                [stretch.checkpoint.step for stretch in run.lost_stretches],
                run.export_summary,
                run.spec.probes and sum(1 for _ in probed(run.chain)),
            ]
            for run in runs
        ]
    )


def forget_receipts(results: Path, *stages: str) -> None:
    """Fixed names are about to be written over, so no earlier receipt may vouch for them."""
    for stage in stages:
        (results / RECEIPTS / stage / "all.json").unlink(missing_ok=True)


def _publish_run(run: Inventory, folder: Path, *, with_model: bool = True) -> None:
    spec = run.spec
    spec.trajectory.settle()
    if not run.is_exported:
        rescue_last_copy(folder, spec.store)
    # First, since it is what a full disk refuses. The folder is then still the earlier run's.
    _publish_model(run.export if run.is_exported and with_model else None, folder / "model")
    for name, text in result_tables(run).items():
        # A table that stays the same keeps its time, or a user's rule that reads it would run again.
        if (text and text.encode()) != ((folder / name).read_bytes() if (folder / name).exists() else None):
            (folder / "manifest.json").unlink(missing_ok=True)  # it says what the other files are of
            if text:
                write_text(folder / name, text)
            else:
                (folder / name).unlink(missing_ok=True)
    (folder / "samples.json").unlink(missing_ok=True)
    if samples := text_samples(run):
        write_json(folder / "samples.json", samples)
    _mirror(spec.job.folder / "monitor", folder / "monitor")
    logs = folder / "logs"
    logs.unlink(missing_ok=True)
    if (spec.job.folder / "attempts").exists():
        logs.symlink_to(os.path.relpath((spec.job.folder / "attempts").resolve(), folder.resolve()))
    write_json(folder / "manifest.json", build_manifest(run))
    for warning in (*shortfalls(run), *remarks(run)):
        notify(f"warning: run {spec.name}: {warning}")


def _publish_model(export: Path | None, target: Path) -> None:
    """A model can be huge, so it is copied only if it is another one, or has lost a file."""
    if export and _is_copy_of(export, target) and not (target / SEAL).exists():
        shutil.copyfile(export / SEAL, target / SEAL)
    if holds_model(target, export):
        return
    if export and (damaged := discard_damaged_files(export)):
        raise UserError(f"{export / damaged[0]} is damaged; the same command exports it again")
    _mirror(export, target)
    if export:
        point_to_own_base(target)
        os.utime(target)  # the export may be older than what a user's rule has made of another model


def _is_copy_of(export: Path | None, target: Path) -> bool:
    if not (export and (target / EXPORT_SUMMARY).exists()):
        return False
    return (target / EXPORT_SUMMARY).stat().st_mtime_ns == (export / EXPORT_SUMMARY).stat().st_mtime_ns


def _mirror(source: Path | None, target: Path) -> None:
    if not (source and source.exists()):
        remove(target)
        return
    with committing(target, sealed=False) as draft:
        shutil.copytree(source, draft, dirs_exist_ok=True)
        remove(target)  # only once its successor is all there
