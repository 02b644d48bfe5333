"""Tells what samerun has written from whatever else lies in the store's folder, such as a user's own `runs/`.

Something counts as samerun's only if it has both a name that samerun gives and content that samerun puts there.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from training.store.entries import SEAL
from training.store.files import ASIDE_PREFIX

KEY, CODE = "[0-9a-f]" * 20, "[0-9a-f]" * 10
INPUT_KINDS = ("downloads", "tokenizers", "curation", "tokens", "checks", "references")
LINEAGES = f"runs/{KEY}/{CODE}"
_DRAFT = ASIDE_PREFIX + "[0-9a-f]" * 32
_SIGNS = {
    "plans": ("runs/*.json", f"*/*{KEY}*.json", "submission.json"),
    "references": (f"pairs-{KEY}.json", f"covered-{KEY}.json"),
    "runs": ("code.json", "source.json", f"claims/{KEY}.json", "jobs/*/attempts", "steps*/*/record.json"),
}


def named_like(root: Path, kind: str) -> list[Path]:
    """The folders with the name of a plan, a snapshot, an entry or a lineage."""
    pattern = f"{kind}/{KEY}/" if kind in ("plans", "code") else f"{kind}/{KEY}/{CODE}/"
    return sorted(root.glob(pattern))


def written(root: Path, kind: str) -> list[Path]:
    signs = _SIGNS.get(kind, (SEAL,))
    return [folder for folder in named_like(root, kind) if any(any(folder.glob(sign)) for sign in signs)]


def drafts(root: Path) -> Iterator[Path]:
    """Of snapshots, entries and downloads."""
    for pattern in (f"code/{_DRAFT}", f"plans/{_DRAFT}", *(f"{kind}/{KEY}/{_DRAFT}" for kind in INPUT_KINDS)):
        yield from sorted(root.glob(pattern))
    yield from sorted(root.glob(f"downloads/{KEY}/{CODE}.partial"))


def registrations(root: Path) -> list[Path]:
    """Format 1 names them by a fingerprint, and format 2 by a longer random id."""
    files = sorted(root.glob("experiments/*.json"))
    return [file for file in files if re.fullmatch("[0-9a-f]{20}|[0-9a-f]{32}", file.stem)]
