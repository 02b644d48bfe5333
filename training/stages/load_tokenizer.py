"""Asks transformers about a pretrained tokenizer once, so that no job that tokenizes plain text has to import it."""

from pathlib import Path

from training.store.entries import committing, is_whole
from training.store.hashes import Stamp, require_unchanged
from training.tokenizing.pipeline import load_pipeline


def run(tokenizer: Path, entry: Path, stamps: dict[str, Stamp]) -> None:
    if not is_whole(entry):
        with committing(entry) as draft:
            load_pipeline(tokenizer).save(draft)
            require_unchanged(stamps)
