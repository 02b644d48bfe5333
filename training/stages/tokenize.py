"""Tokenizes some pieces of one source."""

from collections.abc import Iterator
from pathlib import Path

from training.errors import UserError
from training.settings.data import Source
from training.store.entries import is_whole
from training.store.files import remove
from training.store.hashes import Stamp, require_unchanged
from training.tokenizing.pieces import Piece
from training.tokenizing.tokenize import tokenize_pieces


def run(
    source: Source,
    tokenizer: Path,
    loaded: Path,
    pieces: list[tuple[Piece, Path]],
    stamps: dict[str, Stamp],
    tokenizer_stamps: dict[str, Stamp],
) -> None:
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

    tokenize_pieces(missing(), tokenizer, loaded)
