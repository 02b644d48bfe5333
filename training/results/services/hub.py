"""Uploads an exported model to the Hugging Face Hub."""

import json
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi

from training.errors import UserError
from training.hub_patience import is_temporary, patiently, status_of, without_token
from training.results.services.model_card import model_card
from training.settings.services import Upload
from training.store.files import read_json
from training.store.model_files import ADAPTER_CONFIG, BASE_KEY, OWN_BASE

# What an earlier model may have left and a loader would pick up. Other files, such as a licence, are the owner's.
MODEL_FILES = ("*.safetensors", "*.bin", "*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt")


def upload_model(settings: Upload, folder: Path, manifest: dict[str, Any], *, step: int, final: bool) -> None:
    """A checkpoint goes to the revision `step-N`. The final model goes to main, and with `checkpoints: all` to both."""
    repo = settings.repo_of(manifest["run"])
    files: dict[str, Path | bytes] = {
        path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("[!.]*")) if path.is_file()
    }
    if not files:
        raise UserError(f"upload: there is no model in {folder}")
    if adapter := read_json(folder / ADAPTER_CONFIG):
        base = Path(adapter[BASE_KEY]).expanduser()  # a path tells nothing to others but who you are
        named = {BASE_KEY: base.name} if base.is_absolute() or base.exists() else {}
        files[ADAPTER_CONFIG] = json.dumps(adapter | named, indent=2).encode()
    kind = {"adapter": bool(adapter), "own_base": (folder / OWN_BASE).is_dir()}
    files["README.md"] = model_card(manifest, repo, step, final=final, **kind).encode()
    revisions = [f"step-{step}"] * (not final or settings.checkpoints == "all") + ["main"] * final
    message = f"Upload step {step} of {manifest['run']}"
    try:
        for revision in revisions:
            commit = partial(_commit, repo, revision, files, message, private=settings.private)
            patiently(commit, settings.retries, even_if_silent=True)
    except Exception as error:  # The client, its HTTP library and its storage back end share no base class.
        if (status := status_of(error)) and not is_temporary(status):
            raise UserError(
                f"upload.repo: the Hub refused the upload to {repo} ({without_token(error)}). "
                "Check the name, and that HF_TOKEN or `hf auth login` gives write access to it."
            ) from None
        raise UserError(
            f"upload: {repo} was not uploaded in up to {settings.retries + 1} attempt(s) ({without_token(error)}). "
            "Run the same command again: only the upload is repeated."
        ) from None


def _commit(repo: str, revision: str, files: dict[str, Path | bytes], message: str, *, private: bool) -> None:
    """One commit, so that a revision never holds a part of a model or parts of two."""
    api = HfApi()
    api.create_repo(repo, private=private, exist_ok=True)
    if revision != "main":
        # Not from main: if the upload then failed, main's model would stand under this step's name.
        first_commit = api.list_repo_commits(repo)[-1].commit_id
        api.create_branch(repo, branch=revision, revision=first_commit, exist_ok=True)
    others = [name for name in api.list_repo_files(repo, revision=revision) if name not in files]
    stale = [name for name in others if "/" not in name and any(fnmatch(name, kind) for kind in MODEL_FILES)]
    operations: list[CommitOperation] = [CommitOperationDelete(name) for name in stale]
    operations += [CommitOperationAdd(name, content) for name, content in files.items()]
    api.create_commit(repo, operations, commit_message=message, revision=revision)
