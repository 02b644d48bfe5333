"""Compares what a release has tokenized with how it is read now."""

import filecmp
from pathlib import Path

from training.settings.data import Source
from training.store.entries import committing, is_whole
from training.store.files import read_json, write_json
from training.store.hashes import Stamp, require_unchanged
from training.tokenizing.pieces import SUMMARY, Piece
from training.tokenizing.tokenize import PieceTokenizer


def run(source: Source, tokenizer: Path, piece: Piece, stamps: dict[str, Stamp], old: Path, new: Path) -> None:
    """`new` gets the corrected tokens, or only a note if the old ones are right."""
    if is_whole(new):
        return
    require_unchanged(stamps)
    with committing(new) as draft:
        PieceTokenizer(tokenizer).write(piece, source, draft)
        require_unchanged(stamps)
        files = [file.name for file in old.iterdir() if file.suffix in (".bin", ".idx", ".mask")]
        _, differing, missing = filecmp.cmpfiles(old, draft, files, shallow=False)
        if not (differing or missing) and read_json(old / SUMMARY)["shards"] == read_json(draft / SUMMARY)["shards"]:
            for file in draft.iterdir():
                file.unlink()
            write_json(draft / "review.json", {"same_as": old.parent.name})
