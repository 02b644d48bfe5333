"""From input files to tokens: their hashes, the tokenizer, and some pieces of one source."""

from collections.abc import Iterator
from pathlib import Path

from training.data.curation.selection import Selection, Verdicts
from training.data.reading.files import DataFile
from training.data.reading.pieces import Piece
from training.data.tokenizing.pipeline import load_pipeline
from training.data.tokenizing.tokenize import tokenize_pieces
from training.data.tokenizing.train import train_tokenizer
from training.errors import UserError
from training.settings.data import Source, TokenizerTraining
from training.store.entries import committing, is_whole
from training.store.files import remove
from training.store.hashes import Hashes, Stamp, require_unchanged
from training.store.store import Store


def hash_files(store: Path, paths: list[str]) -> None:
    Hashes(Store(store)).update(paths, save=True)


def make_tokenizer(
    settings: TokenizerTraining,
    sources: list[tuple[Source, list[DataFile]]],
    holdout: float,
    stamps: dict[str, Stamp],
    entry: Path,
) -> None:
    if not is_whole(entry):
        with committing(entry) as draft:
            train_tokenizer(settings, sources, holdout, draft)
            require_unchanged(stamps)


def load_tokenizer(tokenizer: Path, entry: Path, stamps: dict[str, Stamp]) -> None:
    """Asks transformers about it once, so that no job that tokenizes plain text has to import transformers."""
    if not is_whole(entry):
        with committing(entry) as draft:
            load_pipeline(tokenizer).save(draft)
            require_unchanged(stamps)


def run(
    source: Source,
    tokenizer: Path,
    loaded: Path,
    pieces: list[tuple[Piece, Path]],
    stamps: dict[str, Stamp],
    tokenizer_stamps: dict[str, Stamp],
    verdicts: dict[Path, Verdicts],
) -> None:
    """`verdicts` are by entry, for the pieces that are curated."""

    def missing() -> Iterator[tuple[Piece, Source, Path]]:
        for piece, entry in pieces:
            if is_whole(entry):
                continue
            hashed = {path: stamps[path] for path in piece.paths()} | tokenizer_stamps
            require_unchanged(hashed)
            yield piece, source, entry
            try:
                require_unchanged(hashed)
            except UserError:
                remove(entry)  # its name is the hash of other content
                raise

    tokenize_pieces(missing(), tokenizer, loaded, lambda entry: Selection(verdicts[entry]) if verdicts else None)
