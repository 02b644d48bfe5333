"""The jobs that decide which documents are tokenized."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from training.data.curation.filters import survey_filters
from training.data.curation.overlaps import survey_overlaps, write_index
from training.data.curation.signatures import survey_signatures
from training.data.reading.documents import read_documents
from training.data.reading.files import DataFile
from training.data.reading.pieces import Piece, whole
from training.settings.curation import Dedup
from training.settings.data import Source
from training.settings.services import Tasks
from training.settings.user_code import load_definition
from training.store.hashes import Stamp, write_once


class Survey(BaseModel):
    """One look at a piece: for `dedup`, for overlaps with an `index`, or else by the source's filters."""

    piece: Piece
    entry: Path
    dedup: Dedup | None = None
    index: Path | None = None


def index_evaluated(
    sources: dict[str, tuple[Source, list[DataFile]]], tasks: Tasks | None, ngram: int, folder: Path
) -> None:
    texts = {f"source {name}": _texts(source, files) for name, (source, files) in sources.items()}
    if tasks:
        from training.evaluation.scores.tasks import texts_of_items

        texts |= {f"task {name}": items for name, items in texts_of_items(tasks).items()}
    write_index(texts, ngram, folder)


def _texts(source: Source, files: list[DataFile]) -> Iterable[str]:
    return (each.plain_text() for file in files for each in read_documents(whole(source, file), source, Counter()))


def survey(
    source: Source, holdout: float, functions: dict[str, str], surveys: list[Survey], stamps: dict[str, Stamp]
) -> None:
    """`functions` says where in the snapshot each of the user's filters is."""
    for each in surveys:
        if each.dedup:
            fill = partial(survey_signatures, each.piece, source, holdout, each.dedup)
        elif each.index:
            fill = partial(survey_overlaps, each.piece, source, holdout, each.index)
        else:
            fill = partial(_survey_filters, each.piece, source, holdout, functions)
        write_once(each.entry, {path: stamps[path] for path in each.piece.paths()}, fill)


def _survey_filters(piece: Piece, source: Source, holdout: float, functions: dict[str, str], folder: Path) -> None:
    """The user's code is loaded only here, so that a job with nothing left to do does not import it."""
    loaded = {name: load_definition(place, "filter") for name, place in functions.items()}
    survey_filters(piece, source, holdout, loaded, folder)
