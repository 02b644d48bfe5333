"""From input files to tokens: their hashes, the tokenizer, and some pieces of one source."""

from functools import partial
from pathlib import Path

from training.data.curation.selection import Selection, Verdicts
from training.data.reading.pieces import Piece
from training.data.tokenizing.pipeline import load_pipeline
from training.data.tokenizing.tokenize import PieceTokenizer
from training.settings.data import Source
from training.store.hashes import Hashes, Stamp, write_once
from training.store.store import Store


def hash_files(store: Path, paths: list[str]) -> None:
    Hashes(Store(store)).update(paths, save=True)


def load_tokenizer(tokenizer: Path, folder: Path) -> None:
    """Asks transformers about it once, so that no job that tokenizes plain text has to import transformers."""
    load_pipeline(tokenizer).save(folder)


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
    worker = PieceTokenizer(tokenizer, loaded)
    for piece, entry in pieces:
        new_selection = partial(Selection, verdicts[entry]) if verdicts else lambda: None
        hashed = {path: stamps[path] for path in piece.paths()} | tokenizer_stamps
        write_once(entry, hashed, partial(worker.write, piece, source, new_selection=new_selection))
