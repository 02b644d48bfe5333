"""Feeds W&B from the store.

W&B cannot take a row back. A step therefore joins the run's curves only once it is settled, which means that no
restart, rollback or audit can change its outcome. Until then it is shown apart, under `live/`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from training.fingerprint import fingerprint
from training.store.checkpoints import DIGEST, EXPERTS, METRICS, PROBES, Checkpoint, read_rows
from training.store.run.inventory import Inventory
from training.store.run.spec import RunSpec
from training.store.run.tables import evaluation_rows, to_number
from training.trainer.tracking.outbox import DELETED, Outbox, Row, WandbLog, empty_ledger, mode_of, new_rows

TABLES = (METRICS, PROBES, EXPERTS)
Tables = dict[str, list[dict[str, str]]]


class Measured(NamedTuple):
    metrics: list[Row]
    evaluations: list[Row]
    monitored: list[Row]
    """The probes, and the balance of the experts."""

    def up_to(self, step: int) -> "Measured":
        return Measured(*([row for row in rows if row["step"] <= step] for rows in self))

    def after(self, step: int) -> "Measured":
        return Measured(*([row for row in rows if row["step"] > step] for rows in self))


def is_tracked(spec: RunSpec) -> bool:
    settings = spec.settings.tracking.wandb
    return settings is not None and mode_of(settings) != "disabled"


def open_log(spec: RunSpec) -> WandbLog:
    settings, trajectory = spec.settings.tracking.wandb, spec.trajectory
    assert settings
    place = trajectory.lineage.parts[-2:], trajectory.planned_name(trajectory.steps)
    run_id = fingerprint(*place, spec.results.name, spec.name, settings.entity, settings.project)
    # W&B never takes the id of a deleted run again. A new one begins with an empty ledger, and so gets every row.
    while ((folder := spec.results / "wandb" / f"{spec.name}-{run_id}") / DELETED).exists():
        run_id = fingerprint(run_id)
    return WandbLog(settings, run_id=run_id, run_name=spec.name, config=spec.settings.as_written(), folder=folder)


def settled_rows(run: Inventory, after: int, *, is_over: bool) -> Measured:
    """Of the settled steps after `after`, and the evaluations of all settled steps.

    `is_over` says that training has ended for good. The store alone does not: a rollback may yet follow a divergence.
    """
    if is_over or run.is_trained:
        return _measured(run, _committed(run, run.chain.head, after))
    trajectory = run.spec.trajectory
    if run.spec.engine.exact:  # a step that is trained again comes out the same
        measured = _latest_rows(run, after)
        reached = measured.metrics[-1]["step"] if measured.metrics else after
        if unaudited := run.spec.job.first_unaudited_step:
            reached = min(reached, unaudited - 1)
    else:
        resumable = trajectory.resume_checkpoint()
        measured, reached = _measured(run, _committed(run, resumable, after)), resumable.step if resumable else 0
    return measured.up_to(max(reached - trajectory.reach, after))


class Onlooker:
    """Fills the outbox while an attempt trains: with the settled steps, and with each step as a `live/` row at once.

    A run whose steps are settled at once has no need of `live/` rows.
    """

    def __init__(self, spec: RunSpec, outbox: Outbox, live_after: int | None) -> None:
        """`live_after` is the step that the attempt resumes from. With None there are no `live/` rows."""
        self._spec, self._outbox, self._shows_live = spec, outbox, live_after is not None
        self._rollbacks = len(spec.current().trajectory.rollbacks)
        self._go_back_to(live_after or 0)

    def look(self, *, is_over: bool = False) -> None:
        run = Inventory(self._spec)
        trajectory = run.spec.trajectory
        for note in trajectory.rollbacks[self._rollbacks :]:
            self._go_back_to(min(note.back_to, self._live["step"]))
        self._rollbacks = len(trajectory.rollbacks)
        settled, latest = settled_rows(run, self._outbox.ledger()["step"], is_over=is_over), Measured([], [], [])
        if self._shows_live and (trajectory.rollback or run.spec.job.first_unaudited_step or not run.spec.engine.exact):
            latest = _latest_rows(run, self._live["step"]).after(self._live_after)
        # If a rollback came during the reading, the rows may be from both sides of it.
        if trajectory.current() == trajectory:
            live = [{_live_name(key): value for key, value in row.items()} for row in new_rows(self._live, *latest)]
            self._outbox.put(*settled, live=live)

    def _go_back_to(self, step: int) -> None:
        self._live, self._live_after = empty_ledger(step), step or -1  # an evaluation may be of step 0


def _live_name(key: str) -> str:
    return key if key == "step" else f"live/{key.removeprefix('train/')}"


def _committed(run: Inventory, head: Checkpoint | None, after: int) -> Tables:
    chain = run.spec.trajectory.chain_of(head)
    return {name: list(chain.rows(name, after)) for name in TABLES}


def _latest_rows(run: Inventory, after: int) -> Measured:
    """The committed steps, and those that the live attempt has trained since, for as long as none is missing."""
    head = run.chain.head or run.spec.origin_checkpoint()
    tables, reached = _committed(run, head, after), head.step if head else run.spec.trajectory.start
    for draft in _drafts(run.spec):
        steps = [step for row in draft[METRICS] if (step := int(row["step"])) > reached]
        if steps and steps[0] != reached + 1:  # the draft before it has just been committed
            break
        first, reached = max(reached, after) + 1, max(steps, default=reached)
        for name in TABLES:
            tables[name] += [row for row in draft[name] if first <= int(row["step"]) <= reached]
    return _measured(run, tables)


def _drafts(spec: RunSpec) -> Iterator[Tables]:
    for attempt in spec.job.attempts()[-1:]:
        for draft in sorted(attempt.staging.glob("[0-9]*/")):
            # The metrics first: a step's other rows are written before them.
            tables = {name: read_rows(draft, name) for name in TABLES}
            if draft.exists():  # else it was committed meanwhile, and some tables were missed
                yield tables


def _measured(run: Inventory, tables: Tables) -> Measured:
    probes = [{"step": int(row["step"]), f"probes/{row['name']}": float(row["value"])} for row in tables[PROBES]]
    experts = [_numbers(row, "experts/") for row in tables[EXPERTS]]
    return Measured([_numbers(row) for row in tables[METRICS]], evaluation_rows(run), probes + experts)


def _numbers(row: dict[str, str], prefix: str = "") -> dict[str, Any]:
    cells = ((name, cell) for name, cell in row.items() if cell and name != DIGEST)
    return {name if name == "step" else prefix + name: to_number(cell) for name, cell in cells}
