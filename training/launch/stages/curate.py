"""The jobs that decide which documents are tokenized."""

from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from pydantic import BaseModel

from training.data.curation.duplicates import SurveyedPiece, find_duplicates
from training.data.curation.filters import survey_filters
from training.data.curation.overlaps import survey_overlaps, write_index
from training.data.curation.signatures import survey_signatures
from training.data.reading.documents import read_documents
from training.data.reading.files import DataFile
from training.data.reading.pieces import Piece, whole
from training.settings.curation import Dedup
from training.settings.data import Source
from training.settings.services import Tasks
from training.store.entries import committing, is_whole
from training.store.hashes import Stamp, require_unchanged


class Survey(BaseModel):
    """One look at a piece: for `dedup`, for overlaps with an `index`, or else by the source's filters."""

    piece: Piece
    entry: Path
    dedup: Dedup | None = None
    index: Path | None = None


def index_evaluated(
    sources: dict[str, tuple[Source, list[DataFile]]],
    tasks: Tasks | None,
    ngram: int,
    stamps: dict[str, Stamp],
    entry: Path,
) -> None:
    if is_whole(entry):
        return
    texts = {f"source {name}": _texts(source, files) for name, (source, files) in sources.items()}
    if tasks:
        from training.evaluation.scores.tasks import texts_of_items

        texts |= {f"task {name}": items for name, items in texts_of_items(tasks).items()}
    with committing(entry) as draft:
        write_index(texts, ngram, draft)
        require_unchanged(stamps)


def _texts(source: Source, files: list[DataFile]) -> Iterable[str]:
    return (each.plain_text() for file in files for each in read_documents(whole(source, file), source, Counter()))


def survey(
    source: Source, holdout: float, functions: dict[str, str], surveys: list[Survey], stamps: dict[str, Stamp]
) -> None:
    """`functions` says where in the snapshot each of the user's filters is."""
    for each in (each for each in surveys if not is_whole(each.entry)):
        with committing(each.entry) as draft:
            if each.dedup:
                survey_signatures(each.piece, source, holdout, each.dedup, draft)
            elif each.index:
                survey_overlaps(each.piece, source, holdout, each.index, draft)
            else:
                loaded = {name: _load(place) for name, place in functions.items()}
                survey_filters(each.piece, source, holdout, loaded, draft)
            require_unchanged({path: stamps[path] for path in each.piece.paths()})


def _load(reference: str) -> Callable:
    from training.settings.user_code import load_definition  # late: it imports transformers

    return load_definition(reference, "filter")


def deduplicate(pieces: list[SurveyedPiece], dedup: Dedup, part: int, parts: int, entry: Path) -> None:
    if not is_whole(entry):
        with committing(entry) as draft:
            find_duplicates(pieces, dedup, part, parts, draft)
