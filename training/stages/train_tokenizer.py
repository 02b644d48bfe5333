"""Trains a tokenizer on the training sources."""

from pathlib import Path

from training.data.files import DataFile
from training.data.tokenizing.train import train_tokenizer
from training.settings.data import Source, TokenizerTraining
from training.store.files import committing
from training.store.hashes import Stamp, require_unchanged


def run(
    settings: TokenizerTraining,
    sources: list[tuple[Source, list[DataFile]]],
    holdout: float,
    stamps: dict[str, Stamp],
    entry: Path,
) -> None:
    if entry.exists():
        return
    with committing(entry) as draft:
        train_tokenizer(settings, sources, holdout, draft)
        require_unchanged(stamps)
