"""The moment at which a draft becomes a state."""

from pathlib import Path

from training.store.attempts import Attempt
from training.store.files import flush, remove, write_text
from training.store.states import PARTS, Record, State


def commit_state(attempt: Attempt, draft: Path, state: State, record: Record) -> None:
    """Every rename here starts in the attempt's staging folder, so none succeeds once the attempt is fenced."""
    if record.diverged:
        (draft / "diverged").touch()
    write_text(draft / "record.json", record.model_dump_json())
    for path in [*draft.iterdir(), draft]:
        flush(path)
    state.folder.parent.mkdir(exist_ok=True)
    if state.exists and _is_same(state, record):
        _complete(state, draft, record)
        return
    if state.exists and not attempt.fenced:  # an earlier attempt came by here, and rounded differently
        remove(state.results)
        remove(state.folder)
    draft.rename(state.folder)
    flush(state.folder.parent)


def _is_same(state: State, record: Record) -> bool:
    try:
        return state.record.tensors == record.tensors
    except (ValueError, FileNotFoundError):
        return False


def _complete(state: State, draft: Path, record: Record) -> None:
    """Adds the parts that the state lacks. Those that it has may be being read."""
    parts = tuple(part for part in PARTS if (draft / part).exists() and not state.has(part))
    stored = state.record
    files = {name: checksum for name, checksum in stored.files.items() if not name.startswith(parts)}
    files |= {name: checksum for name, checksum in record.files.items() if name.startswith(parts)}
    write_text(draft / "record.json", stored.model_copy(update={"files": files}).model_dump_json())
    for name in ("record.json", *parts):
        (draft / name).replace(state.folder / name)
    flush(state.folder)
    remove(draft)
