"""Feeds W&B from the store. It gets only steps that will never be trained again, so none is dropped or doubled."""

from training.results.tables import evaluation_rows
from training.services.wandb import WandbLog
from training.spec import RunSpec
from training.store.fingerprint import fingerprint
from training.store.states import METRICS, read_rows


def open_log(spec: RunSpec) -> WandbLog | None:
    settings = spec.settings.tracking.wandb
    if settings is None or settings.mode == "disabled":
        return None
    way = spec.trajectory
    run_id = fingerprint(
        way.lineage.parts[-2:], way.name(way.steps), spec.results.name, spec.name, settings.entity, settings.project
    )
    folder = spec.results / "wandb" / f"{spec.name}-{run_id}"
    return WandbLog(settings, run_id=run_id, run_name=spec.name, config=spec.settings.as_written(), folder=folder)


def sync_log(log: WandbLog, spec: RunSpec) -> None:
    way = spec.trajectory
    head = way.final if way.final.exists else way.divergence() or way.resume_state()
    if head is None:
        return
    logged = log.logged_step
    rows = (row for state in head.history() if state.step > logged for row in read_rows(state.folder / "metrics.csv"))
    metrics = ({name: _number(cell) for name, cell in zip(METRICS, row, strict=True) if cell} for row in rows)
    log.sync(metrics, [row for row in evaluation_rows(spec) if row["step"] <= head.step])


def _number(cell: str) -> float:
    return int(cell) if cell.isdigit() else float(cell)
