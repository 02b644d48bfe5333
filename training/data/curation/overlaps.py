"""`decontaminate`: the runs of words in what is evaluated on, and the training documents that have one of them."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from training.data.curation.records import candidates, words_of, write_verdicts
from training.data.reading.pieces import Piece
from training.settings.data import Source
from training.store.files import read_json, write_json

# A text of fewer words than the n-gram is looked for as a whole, unless it is so short that anyone might write it.
FEWEST_WORDS = 8
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def write_index(texts: dict[str, Iterable[str]], ngram: int, folder: Path) -> None:
    """`texts` are by the source or task that they belong to."""
    lengths, by_owner = {ngram}, []
    for own_texts in texts.values():
        runs = [np.zeros(0, np.uint64)]
        for words in map(words_of, own_texts):
            if len(words) >= min(FEWEST_WORDS, ngram):
                lengths.add(length := min(len(words), ngram))
                runs += _runs(words, [length])
        by_owner.append(np.unique(np.concatenate(runs)))
    hashes, firsts = np.unique(np.concatenate(by_owner), return_index=True)
    np.savez(
        folder / "index.npz", hashes=hashes, owners=np.cumsum(list(map(len, by_owner))).searchsorted(firsts, "right")
    )
    write_json(folder / "index.json", {"owners": list(texts), "lengths": sorted(lengths)})


def survey_overlaps(piece: Piece, source: Source, holdout: float, index: Path, folder: Path) -> None:
    about = read_json(index / "index.json")
    with np.load(index / "index.npz") as arrays:
        hashes, owners = arrays["hashes"], arrays["owners"]

    def reason(text: str) -> str | None:
        for runs in _runs(words_of(text), about["lengths"]) if len(hashes) else ():
            places = hashes.searchsorted(runs).clip(max=len(hashes) - 1)
            if len(hits := places[hashes[places] == runs]):
                return f"it overlaps {about['owners'][owners[hits[0]]]}"
        return None

    found = candidates(piece, source, holdout)
    write_verdicts(((each.position, reason(each.document.plain_text())) for each in found), folder)


def _runs(words: list[str], lengths: Collection[int]) -> Iterator[np.ndarray]:
    """For each length, a hash of every run of that many words."""
    single = runs = np.fromiter(map(xxh3_64_intdigest, map(str.encode, words)), np.uint64, len(words))
    for length in range(2, min(max(lengths), len(words)) + 1):
        runs = runs[:-1] * _MULTIPLIER + single[length - 1 :]
        if length in lengths:
            yield runs
