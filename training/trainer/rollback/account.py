"""What users are told of a run's rollbacks: in the terminal, the manifest and the tables."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from training.engine.loop.rollback import first_spike
from training.errors import UserError
from training.store.checkpoints import METRICS, Row, format_table
from training.store.rollbacks import RollbackNote
from training.store.run.spec import RunSpec
from training.store.trajectory import Trajectory

# A batch whose gradient is this many times the usual one can do harm while its own loss looks normal.
SUSPECT_GRADIENT = 5


def numbered_rollback(trajectory: Trajectory, number: int) -> tuple[Trajectory, RollbackNote]:
    """The one that a user asks for with `--rollback`, and the trajectory that it left."""
    if not 1 <= number <= len(trajectory.rollbacks):
        raise UserError(f"--rollback: the run has had {len(trajectory.rollbacks)} rollback(s), which count from 1")
    return trajectory.abandoned()[number - 1]


def abandoned_rows(left: Trajectory, note: RollbackNote) -> Iterator[Row]:
    """The metrics of the steps that a rollback has abandoned."""
    return (row for row in left.chain().rows(METRICS, note.back_to) if int(row["step"]) <= note.detected_at)


def suspect_step(left: Trajectory, note: RollbackNote) -> int:
    """The step whose batch most likely began the spike."""
    assert left.rollback
    rows = left.chain().rows(METRICS, max(note.back_to - left.rollback.window_steps, left.start))
    norms = {int(row["step"]): float(row["grad_norm"]) for row in rows}
    if (diverged := left.divergence()) and diverged.step == note.detected_at:
        return note.detected_at
    first_high = max(note.detected_at - left.rollback.patience_steps, note.back_to) + 1
    usual = median([norm for step, norm in norms.items() if step < first_high] or [0])
    is_step_before = first_high - 1 > note.back_to and norms.get(first_high - 1, 0) > SUSPECT_GRADIENT * usual
    return first_high - is_step_before


def row_losses_file(left: Trajectory, note: RollbackNote) -> Path:
    """Holds, for each abandoned step, the loss of each row of its batch under the weights of step `back_to`."""
    # Not beside the note, which a change of the rules such as a higher `max_times` puts into another folder.
    return left.lineage / "rollbacks" / "rows" / f"{left.name(note.detected_at)}-from-{note.back_to}.json"


def described(note: RollbackNote) -> str:
    first, last = note.skipped
    return f"went back from step {note.detected_at} to step {note.back_to}, and skips batches {first} to {last}"


def news(trajectory: Trajectory) -> Iterator[str]:
    """For the terminal, while the run trains."""
    for number, note in enumerate(trajectory.rollbacks, 1):
        yield f"rollback {number}: {described(note)}; `samerun inspect` shows why"


def news_at_start(trajectory: Trajectory) -> Iterator[str]:
    if trajectory.rollbacks and (step := trajectory.resume_step()) < (goal := trajectory.rollbacks[-1].back_to):
        yield f"a rollback goes back to step {goal}, which is not kept, so training starts at {step + 1}"


def manifest_entry(trajectory: Trajectory) -> dict[str, Any]:
    listed = [
        {"detected_at": note.detected_at, "back_to": note.back_to, "skip_steps": [list(note.skipped)]}
        for note in trajectory.rollbacks
    ]
    return {"rollbacks": listed}


def result_table(trajectory: Trajectory) -> dict[str, str | None]:
    rows = [
        row | {"rollback": number}
        for number, (left, note) in enumerate(trajectory.abandoned(), 1)
        for row in abandoned_rows(left, note)
    ]
    return {"abandoned.csv": format_table(METRICS, rows) if rows else None}


def remarks_on(spec: RunSpec) -> list[str]:
    trajectory = spec.trajectory
    found = [
        f"Metrics of the steps that rollback {number} abandoned are lost. The run itself does not need them."
        for number, (left, note) in enumerate(trajectory.abandoned(), 1)
        if len(list(abandoned_rows(left, note))) < note.detected_at - note.back_to
    ]
    if trajectory.rollbacks and not trajectory.reach and (step := first_spike(trajectory)):
        found.append(
            f"The loss spiked again at step {step}, when no rollback was left. With a higher rollback.max_times, the "
            "same command goes back to before that."
        )
    return found + _about_abandoned_origin(spec)


def _about_abandoned_origin(spec: RunSpec) -> list[str]:
    """A run does not wait to see whether the step that it starts from is abandoned later, so the user has to know."""
    if not (origin := spec.settings.origin):
        return []
    trajectory = spec.ancestors[0]
    later = trajectory.until(trajectory.steps + trajectory.reach).current().rollbacks[len(trajectory.rollbacks) :]
    if not later or later[0].back_to >= trajectory.steps:
        return []
    return [
        f"It goes on from step {trajectory.steps} of run {origin.run}, which a rollback at step "
        f"{later[0].detected_at} has abandoned, so the spike may have harmed these weights. A from.step of at most "
        f"{later[0].back_to} or at least {later[0].detected_at} avoids that."
    ]
