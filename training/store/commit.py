"""The moment at which a draft becomes a checkpoint."""

import zlib
from pathlib import Path
from typing import Any

from training.fingerprint import fingerprint
from training.store.attempts import Attempt
from training.store.chains import outcome_of
from training.store.checkpoints import COLUMNS, METRICS, PARTS, Checkpoint, Record, Row, format_table, read_rows
from training.store.files import file_checksum, flush, read_checked_json, remove, write_checked_json, write_text
from training.store.replays import note_replayed
from training.store.trajectory import Trajectory


def commit(
    trajectory: Trajectory,
    attempt: Attempt,
    draft: Path,
    record: Record,
    parent: Checkpoint | None,
    evaluations: dict[str, dict[str, Any]] | None = None,
) -> Checkpoint:
    """Every rename here starts in the attempt's staging folder, so none succeeds once the attempt is fenced."""
    head = trajectory.head()
    is_saved_again = parent is not None and parent.step == record.step  # with the parts that it lacked
    checkpoint = parent if parent and is_saved_again else _place(trajectory, record, read_rows(draft, METRICS))
    tables = {name: file_checksum(draft / name) for name in COLUMNS if (draft / name).exists()}
    previous, writer = parent and checkpoint.reference(parent.folder), checkpoint.reference(attempt.folder)
    record = record.model_copy(update={"previous": previous, "attempt": writer, "tables": tables})
    for key, evaluation in (evaluations or {}).items():
        if read_checked_json(checkpoint.result(key)) is None:
            write_checked_json(checkpoint.result(key), evaluation, attempt.staging)
    if record.step and (followed := trajectory.followed()):
        # The initial weights are on no record, so they count once a step has followed from them.
        for each in (parent, checkpoint) if parent and parent.step == 0 else (checkpoint,):
            note_replayed(followed, each)
    write_checked_json(draft / "record.json", record.model_dump())
    for path in [*draft.iterdir(), draft]:
        flush(path)
    checkpoint.folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        draft.rename(checkpoint.folder)
    except OSError:
        if attempt.fenced or not checkpoint.folder.exists():
            raise
        _complete(trajectory, checkpoint, draft, record, parent)
    flush(checkpoint.folder.parent)
    trajectory.move_ref(head, checkpoint, attempt.staging)
    return checkpoint


def _place(trajectory: Trajectory, record: Record, metrics: list[Row]) -> Checkpoint:
    """The last step's outcome counts too, since a step at a rate of 0 changes only the optimizer."""
    format_1 = trajectory.format_1_place(record.step)
    if (stored := format_1.record) and stored.tensors == record.tensors:
        return format_1
    return trajectory.place(record.step, fingerprint(record.tensors, [outcome_of(row) for row in metrics[-1:]])[:12])


def _complete(
    trajectory: Trajectory, checkpoint: Checkpoint, draft: Path, record: Record, parent: Checkpoint | None
) -> None:
    """These bits were committed before. Adds only what the checkpoint lacks, since the rest may be being read."""
    parts = tuple(part for part in PARTS if (draft / part).exists() and not checkpoint.has(part))
    tables = list(record.tables or ())
    if stored := checkpoint.record:
        checksums = _redo_lost_tables(trajectory, checkpoint, draft, parent)
        files = {name: checksum for name, checksum in stored.files.items() if not name.startswith(parts)}
        files |= {name: checksum for name, checksum in record.files.items() if name.startswith(parts)}
        record = stored.model_copy(update={"files": files, "tables": stored.tables and stored.tables | checksums})
        tables = list(checksums)
        write_checked_json(draft / "record.json", record.model_dump())
    for part in parts if stored else PARTS:
        remove(checkpoint.folder / part)
    for name in ("record.json", *tables, *parts):
        (draft / name).replace(checkpoint.folder / name)
    flush(checkpoint.folder)
    remove(draft)


def _redo_lost_tables(
    trajectory: Trajectory, checkpoint: Checkpoint, draft: Path, parent: Checkpoint | None
) -> dict[str, int]:
    """This attempt may have saved at other steps than the first, so rows are gathered from its own checkpoints."""
    after, checksums = checkpoint.parent_step, {}
    for name in COLUMNS:
        if checkpoint.table(name, after) is None:
            own = [row for row in read_rows(draft, name) if int(row["step"]) > after]
            rows = [*trajectory.chain_of(parent).rows(name, after), *own]
            if len(rows) == checkpoint.step - after if name == METRICS else rows:
                write_text(draft / name, text := format_table(name, rows))
                checksums[name] = zlib.crc32(text.encode())
    return checksums
