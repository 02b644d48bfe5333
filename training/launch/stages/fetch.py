"""Resolves a Hub name to a commit, once per store, and downloads its files."""

import shutil
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import HfApi
from huggingface_hub.hf_api import RepoFile

from training.errors import is_disk_full
from training.hub_patience import not_on_the_hub, patiently
from training.store.downloads import is_complete, looks_usable, note_complete
from training.store.entries import committing, is_whole
from training.store.files import read_checked_json, remove, write_json


def run(
    setting: str,
    kind: str,
    name: str,
    revision: str | None,
    patterns: list[str],
    fallback: list[str],
    commit_file: Path,
    folder: Path,
) -> None:
    """The files that match `fallback` are taken only from a repository without safetensors."""
    commit_file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(commit_file.with_suffix(".lock")):  # a model and its tokenizer share the commit, and the folder above
        known = read_checked_json(commit_file) or {}
        is_stored = bool(known) and is_whole(folder)
        if is_stored and is_complete(folder):
            return
        sizes = None
        try:
            commit, sizes = patiently(lambda: _list(kind, name, known.get("commit", revision), patterns, fallback))
            if not known:  # with the commit lost, nobody knows what the files that are left belong to
                remove(folder.parent)
                write_json(commit_file, {"name": name, "commit": commit})
            if not is_stored or _lacking(folder, sizes):
                _download(kind, name, commit, sizes, folder)
        except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
            if is_disk_full(error):
                raise
            # A stored one that the Hub cannot be asked about has to do.
            if not (is_stored and sizes is None and looks_usable(folder, patterns)):
                raise not_on_the_hub(setting, name, error) from None
        note_complete(folder)


def _list(
    kind: str, name: str, revision: str | None, patterns: list[str], fallback: list[str]
) -> tuple[str, dict[str, int]]:
    """The commit, and the size of each wanted file."""
    hub = HfApi()
    repository: Any = hub.repo_info(name, repo_type=kind, revision=revision)
    # The list in `repository` is cut short for a large one. The tree comes page by page.
    tree = hub.list_repo_tree(name, repo_type=kind, revision=repository.sha, recursive=kind != "model")
    sizes = {item.path: item.size for item in tree if isinstance(item, RepoFile)}
    if not any(fnmatch(file, "model*.safetensors") for file in sizes):
        patterns = patterns + fallback
    return repository.sha, {file: size for file, size in sizes.items() if any(fnmatch(file, each) for each in patterns)}


def _download(kind: str, name: str, commit: str, sizes: dict[str, int], folder: Path) -> None:
    unfinished = folder.with_suffix(".partial")  # not a fresh name, so that a download that was cut short goes on
    unfinished.mkdir(parents=True, exist_ok=True)
    for file in sizes:
        patiently(partial(HfApi().hf_hub_download, name, file, repo_type=kind, revision=commit, local_dir=unfinished))
    if lacking := _lacking(unfinished, sizes):
        (unfinished / lacking[0]).unlink(missing_ok=True)
        raise OSError(f"{lacking[0]} has not arrived whole; run the same command again")
    shutil.rmtree(unfinished / ".cache", ignore_errors=True)
    remove(folder)
    with committing(folder) as draft:
        unfinished.replace(draft)


def _lacking(folder: Path, sizes: dict[str, int]) -> list[str]:
    return [
        file for file, size in sizes.items() if not (folder / file).is_file() or (folder / file).stat().st_size != size
    ]
