"""Writing so that a reader, or a crash, sees all of a file or folder or none of it."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ASIDE_PREFIX = ".aside-"


def aside(path: Path) -> Path:
    """A fresh name beside `path`: on the same file system, so that a rename between the two is atomic."""
    return path.with_name(f"{ASIDE_PREFIX}{uuid.uuid4().hex}")


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = aside(path)
    try:
        draft.write_text(text, encoding="utf-8")
        flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def read_json(path: Path, default: Any = None) -> Any:
    """The file's value, or `default` if there is no such file."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return default


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def committing(entry: Path) -> Iterator[Path]:
    """Yields an empty folder that becomes `entry` if the block succeeds. Of two writers, the first one wins."""
    draft = aside(entry)
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in [*draft.rglob("*"), draft]:
            flush(path)
        try:
            draft.rename(entry)
        except OSError:
            if not entry.is_dir():
                raise
        flush(entry.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove(folder: Path) -> None:
    """Deletes a folder, if it is there, without ever leaving a part of it under its name."""
    doomed = aside(folder)
    try:
        folder.rename(doomed)
    except FileNotFoundError:
        return
    shutil.rmtree(doomed, ignore_errors=True)
