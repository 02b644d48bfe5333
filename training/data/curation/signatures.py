"""What tells a piece's documents from others. Two that share a band may be copies, and their signatures decide."""

import os
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
from rensa import RMinHash

from training.data.curation.records import Candidate, candidates, words_of
from training.data.reading.documents import Document
from training.data.reading.pieces import Piece
from training.settings.curation import Dedup
from training.settings.data import Source
from training.store.files import read_json, write_json

SHINGLE_WORDS, SEED = 5, 1
# With 256 hashes, the estimate of a similarity is off by about 0.02. 16 bits of each are enough to tell them apart.
HASHES, HASH = 256, np.dtype("<u2")
LEAST_RECALL = 0.99  # of the bands, for two documents right at the threshold
DOCUMENTS_PER_RUN = 4096  # their bands are sorted in memory
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def survey_signatures(piece: Piece, source: Source, holdout: float, dedup: Dedup, folder: Path) -> None:
    """Writes the bands as sorted runs of `keys` and `positions`, and each signature at its document's position."""
    ends, documents, found = [0], 0, candidates(piece, source, holdout)
    width = signature_width(dedup)
    row_type = np.dtype([("position", "<u4"), ("hash", "<u8"), ("signature", HASH, (width,))])
    with (
        (folder / "keys").open("wb") as keys,
        (folder / "positions").open("wb") as positions,
        (folder / "signatures").open("wb") as signatures,
    ):
        while len(run := np.fromiter(_described(islice(found, DOCUMENTS_PER_RUN), dedup), row_type)):
            for position, _, signature in run:
                signatures.seek(int(position) * width * HASH.itemsize)
                signatures.write(signature.data)
            bands = run["hash"][:, None] if dedup.method == "exact" else _bands(run["signature"], dedup.threshold)
            order = np.argsort(bands, axis=None)
            keys.write(bands.ravel()[order].data)
            positions.write(run["position"][order // bands.shape[1]].data)
            ends.append(ends[-1] + bands.size)
            documents += len(run)
    write_json(folder / "survey.json", {"documents": documents, "run_ends": ends})


def signature_width(dedup: Dedup) -> int:
    return 1 if dedup.method == "exact" else HASHES


def _described(run: Iterator[Candidate], dedup: Dedup) -> Iterator[tuple[int, int, np.ndarray]]:
    for position, _, _, document in run:
        values = [document.size] if dedup.method == "exact" else _min_hashes(document)
        yield position, document.own_hash, np.array(values, np.uint64).astype(HASH)


def _min_hashes(document: Document) -> list[int]:
    text = document.plain_text()
    words, hashes = words_of(text), RMinHash(HASHES, SEED)
    shingles = zip(*(words[first:] for first in range(SHINGLE_WORDS)), strict=False)
    hashes.update(list(map(" ".join, shingles)) or [text])
    return hashes.digest()


def _bands(signatures: np.ndarray, threshold: float) -> np.ndarray:
    """Long bands bring few documents together by chance, so they are as long as the recall allows."""
    length = max(n for n in range(1, HASHES + 1) if 1 - (1 - threshold**n) ** (HASHES // n) >= LEAST_RECALL)
    count = HASHES // length
    keys = np.tile(np.arange(count, dtype=np.uint64), (len(signatures), 1))
    for offset in range(length):
        keys = (keys + signatures[:, offset : count * length : length]) * _MULTIPLIER
        keys ^= keys >> np.uint64(32)
    return keys


def band_count(entry: Path) -> int:
    return read_json(entry / "survey.json")["run_ends"][-1]


def read_bands(entry: Path, first_key: int, last_key: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Run by run, the keys in this range and their documents' positions."""
    ends = read_json(entry / "survey.json")["run_ends"]
    for start, stop in pairwise(ends):
        keys = np.memmap(entry / "keys", "<u8", "r", 8 * start, (stop - start,))
        low, high = keys.searchsorted(np.uint64(first_key)), keys.searchsorted(np.uint64(last_key), "right")
        yield np.array(keys[low:high]), np.fromfile(entry / "positions", "<u4", high - low, offset=4 * (start + low))


def read_signatures(entry: Path, positions: np.ndarray, width: int) -> np.ndarray:
    size = width * HASH.itemsize
    with (entry / "signatures").open("rb", buffering=0) as file:
        rows = b"".join(os.pread(file.fileno(), size, position * size) for position in positions.tolist())
    return np.frombuffer(rows, HASH).reshape(-1, width)
