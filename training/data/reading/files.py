"""Which files a source names, and what format each is in."""

import glob
import importlib.util
import os
import re
from functools import cache
from pathlib import Path

from pydantic import BaseModel

from training.data.reading.splits import files_of_split
from training.errors import UserError, notify
from training.settings.data import Source, megatron_prefix

FORMATS = {
    "txt": "text",
    "text": "text",
    "md": "text",
    "rst": "text",
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "json",
    "csv": "csv",
    "tsv": "tsv",
    "parquet": "parquet",
    "arrow": "arrow",
    "feather": "arrow",
}
TOKEN_FILES = (".bin", ".npy", ".ds")
TOKEN_TABLES = ("jsonl", "json", "parquet", "arrow")
COMPRESSIONS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd", "bz2": "bzip2", "xz": "xz"}
# What lies beside the data in a Hub repository or a folder that `datasets` saved.
METADATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json", re.IGNORECASE)
_say_once = cache(notify)


class DataFile(BaseModel, frozen=True):
    path: str
    size: int
    sha256: str


def detect(path: str) -> tuple[str | None, str | None]:
    """The format and the compression that a file's name indicates."""
    extensions = path.rpartition(os.sep)[2].lower().split(".")[1:]
    compression = COMPRESSIONS[extensions.pop()] if extensions and extensions[-1] in COMPRESSIONS else None
    return FORMATS.get(extensions[-1]) if extensions else None, compression


def source_files(name: str, source: Source, root: Path) -> list[Path]:
    """The source's files: in the order of its `path` list, and by name within a folder or glob."""
    if source.format == "python":
        module = importlib.util.find_spec("pydoc_data.topics")
        if module is None or module.origin is None:
            raise UserError(f"data.sources.{name}.format: this Python was installed without `pydoc_data`")
        return [Path(module.origin)]
    key = f"data.sources.{name}.path"
    find = _megatron_files if source.format == "megatron" else _document_files
    return list(dict.fromkeys(file for pattern in source.paths() for file in find(key, source, root, pattern)))


def _matches(root: Path, pattern: str) -> list[Path]:
    path = Path(pattern).expanduser()
    if (root / path).exists():
        return [root / path]
    return [root / match for match in sorted(glob.glob(str(path), root_dir=root, recursive=True))]  # noqa: PTH207


def _megatron_files(key: str, source: Source, root: Path, pattern: str) -> list[Path]:
    prefix = megatron_prefix(pattern)
    indexes = _matches(root, f"{prefix}.idx") or _matches(root, f"{prefix}/*.idx")
    if not indexes:
        raise UserError(f"{key}: there is no Megatron index {root / prefix}.idx")
    files = [index.with_suffix(suffix) for index in indexes for suffix in (".bin", ".idx")]
    for file in files:
        if not file.is_file():
            raise UserError(f"{key}: there is no file {file}")
    return files


def _document_files(key: str, source: Source, root: Path, pattern: str) -> list[Path]:
    matches = _matches(root, pattern)
    files = [file for match in matches for file in (_folder_files(key, source, match) if match.is_dir() else [match])]
    if files and (len(matches) > 1 or matches[0].is_dir()):
        files = files_of_split(key, source, Path(os.path.commonpath(matches)), files)
    if not files and _matches(root, f"{pattern}.idx"):
        raise UserError(f"{key}: {pattern} is a Megatron prefix; add `format: megatron`")
    if not files:
        raise UserError(f"{key}: no data file matches {root / pattern}")
    for file in files:
        if source.format == "auto" and not detect(file.name)[0]:
            known = ", ".join(sorted({*FORMATS.values(), "megatron", "tokens"}))
            raise UserError(f"{key}: cannot tell the format of {file} from its name; set `format` to one of {known}")
        if source.format == "tokens" and (found := detect(file.name))[0] not in TOKEN_TABLES and any(found):
            raise UserError(f"{key}: `format: tokens` reads flat files that are not compressed, or tables; not {file}")
    return files


def _folder_files(key: str, source: Source, folder: Path) -> list[Path]:
    files = [file for file in _matches(folder, "**/*") if not METADATA.fullmatch(file.name) and not file.is_dir()]
    wanted = set(FORMATS.values()) if source.format == "auto" else {source.format}
    chosen = [file for file in files if detect(file.name)[0] in wanted]
    if source.format == "tokens":
        flat = [file for file in files if file.suffix.lower() in TOKEN_FILES]
        chosen = flat or [file for file in files if detect(file.name)[0] in TOKEN_TABLES]
        files = [file for file in files if file in chosen or ".ds." not in file.name]  # datatrove's notes on a file
    if not chosen:
        return files
    if others := sorted(set(files) - set(chosen)):
        _say_once(f"{key}: leaving out {len(others)} file(s) with another extension, such as {others[0]}")
    return chosen
