"""Writing so that a reader, or a crash, sees all of a file or folder or none of it."""

import json
import os
import shutil
import uuid
import zlib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from training.errors import UserError
from training.fingerprint import fingerprint

ASIDE_PREFIX = ".aside-"
Content = TypeVar("Content", bound=BaseModel)


class DamagedFile(UserError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is damaged; `samerun check` shows the way on")


def aside(path: Path) -> Path:
    """A fresh name beside `path`: on the same file system, so that a rename between the two is atomic."""
    return path.with_name(f"{ASIDE_PREFIX}{uuid.uuid4().hex}")


def write_text(path: Path, text: str, drafts: Path | None = None) -> None:
    """The draft lies beside `path`, or in the folder `drafts`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = aside(drafts / path.name if drafts else path)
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
    except ValueError:
        raise DamagedFile(path) from None


def write_checked_json(path: Path, values: dict[str, Any], drafts: Path | None = None) -> None:
    write_text(path, json.dumps(values | {"checksum": fingerprint(values)}, ensure_ascii=False) + "\n", drafts)


def read_checked_json(path: Path) -> dict[str, Any] | None:
    """None if the file is missing or damaged. One without a checksum passes if it parses."""
    try:
        values = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    if not isinstance(values, dict):
        return None
    checksum = values.pop("checksum", None)
    return values if checksum is None or checksum == fingerprint(values) else None


def read_checked(kind: type[Content], path: Path) -> Content | None:
    """None if the file is missing or damaged, or holds something else than a `kind`."""
    try:
        return kind.model_validate(read_checked_json(path))
    except ValidationError:
        return None


def file_checksum(path: Path) -> int | None:
    checksum = 0
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                checksum = zlib.crc32(block, checksum)
    except FileNotFoundError:
        return None
    return checksum


def names_in(folder: Path | str) -> list[str]:
    """Sorted, and without drafts. Empty if there is no such folder."""
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith(ASIDE_PREFIX))  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(folder: Path) -> None:
    """Deletes a folder, if it is there, without ever leaving a part of it under its name."""
    doomed = aside(folder)
    try:
        folder.rename(doomed)
    except FileNotFoundError:
        return
    shutil.rmtree(doomed, ignore_errors=True)
