"""Finds the documents that repeat an earlier one.

Each job takes a range of the bands' keys. A verdict depends only on the documents that share a key and on their order,
so it is the same however the corpus is cut into pieces and the keys into ranges.
"""

from itertools import pairwise
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from training.data.curation.records import read_verdicts
from training.data.curation.signatures import band_count, read_bands, read_signatures, signature_width
from training.settings.curation import Dedup

BANDS_AT_ONCE, PAIRS_AT_ONCE = 100_000, 4096
POSITION_BITS = 32  # a document's id is its piece's number, followed by its position there


class SurveyedPiece(BaseModel, frozen=True):
    signatures: Path
    filtered: Path | None


def find_duplicates(pieces: list[SurveyedPiece], dedup: Dedup, part: int, parts: int, folder: Path) -> None:
    """Writes the sorted ids of those that this part of the keys gives away."""
    rounds = sum(band_count(piece.signatures) for piece in pieces) // parts // BANDS_AT_ONCE + 1
    borders = [2**64 * (part * rounds + number) // (parts * rounds) for number in range(rounds + 1)]
    found = np.zeros(0, np.int64)
    for first_key, end in pairwise(borders):
        pairs = _sharing_a_band(pieces, first_key, end - 1)
        pairs = pairs[~np.isin(pairs[:, 1], found)]
        chunks = np.array_split(pairs, len(pairs) // PAIRS_AT_ONCE + 1)
        found = np.unique(np.concatenate([found, *(each[_are_alike(pieces, each, dedup), 1] for each in chunks)]))
    np.save(folder / "duplicates.npy", found)


def duplicates_in(piece: int, parts: list[Path]) -> np.ndarray:
    """Their positions."""
    found = []
    for part in parts:
        ids = np.load(part / "duplicates.npy", mmap_mode="r")
        first, end = ids.searchsorted([piece << POSITION_BITS, (piece + 1) << POSITION_BITS])
        found.append(ids[first:end] - (piece << POSITION_BITS))
    return np.unique(np.concatenate(found))


def _sharing_a_band(pieces: list[SurveyedPiece], first_key: int, last_key: int) -> np.ndarray:
    """Pairs of ids. Each document is paired with the first that has its key, and with the one before it."""
    all_keys, all_ids = [np.zeros(0, np.uint64)], [np.zeros(0, np.int64)]
    for number, piece in enumerate(pieces):
        filtered = read_verdicts(piece.filtered)[0]["position"] if piece.filtered else np.zeros(0)
        for keys, positions in read_bands(piece.signatures, first_key, last_key):
            stays = ~np.isin(positions, filtered)  # or a filtered first copy would take the others along
            all_keys.append(keys[stays])
            all_ids.append(positions[stays].astype(np.int64) + (number << POSITION_BITS))
    keys, ids = np.concatenate(all_keys), np.concatenate(all_ids)
    order = np.lexsort((ids, keys))
    keys, ids = keys[order], ids[order]
    later = np.flatnonzero(keys[1:] == keys[:-1]) + 1
    earlier = np.concatenate([keys.searchsorted(keys[later]), later - 1])
    pairs = np.unique(np.stack([ids[earlier], np.tile(ids[later], 2)], axis=1), axis=0)
    return pairs[pairs[:, 0] != pairs[:, 1]]


def _are_alike(pieces: list[SurveyedPiece], pairs: np.ndarray, dedup: Dedup) -> np.ndarray:
    width = signature_width(dedup)
    numbers, positions = np.divmod(pairs, 1 << POSITION_BITS)
    signatures = np.zeros((len(pairs), 2, width), np.uint16)
    for number in np.unique(numbers).tolist():
        signatures[numbers == number] = read_signatures(pieces[number].signatures, positions[numbers == number], width)
    return (signatures[:, 0] == signatures[:, 1]).mean(axis=1) >= dedup.threshold
