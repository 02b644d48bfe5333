"""Fills samples with whole documents. It depends on their lengths alone, so any process finds the same samples."""

from bisect import bisect_left, bisect_right, insort
from functools import lru_cache
from itertools import accumulate

import numpy as np

from training.data.batches.corpus import Corpus

# So many neighbouring documents are packed together, and only their packing is held in memory.
WINDOW_DOCUMENTS = 4096


class WholePacking:
    def __init__(self, corpus: Corpus, capacity: int) -> None:
        self._corpus, self._capacity = corpus, capacity
        self._window = lru_cache(maxsize=256)(self._pack)
        firsts = range(0, corpus.documents, WINDOW_DOCUMENTS)
        self._before = list(accumulate((len(self._window(first)[1]) - 1 for first in firsts), initial=0))

    def __len__(self) -> int:
        return self._before[-1]

    def __getitem__(self, sample: int) -> list[int]:
        """The numbers of its documents."""
        window = bisect_right(self._before, sample) - 1
        documents, borders = self._window(window * WINDOW_DOCUMENTS)
        place = sample - self._before[window]
        return documents[borders[place] : borders[place + 1]].tolist()

    def _pack(self, first: int) -> tuple[np.ndarray, np.ndarray]:
        """The window's documents sample by sample, and where each sample begins among them."""
        lengths = self._corpus.lengths(first, min(first + WINDOW_DOCUMENTS, self._corpus.documents))
        samples = sorted(sorted(sample) for sample in _best_fit(lengths.clip(max=self._capacity), self._capacity))
        borders = np.cumsum([0, *map(len, samples)], dtype=np.int32)
        return first + np.array([document for sample in samples for document in sample]), borders


def _best_fit(lengths: np.ndarray, capacity: int) -> list[list[int]]:
    """The longest document first, each into the sample in which it leaves the least room."""
    samples: list[list[int]] = []
    rooms: list[tuple[int, int]] = []
    order = np.argsort(-lengths, kind="stable")
    for document, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        if (place := bisect_left(rooms, (length, 0))) == len(rooms):
            room, sample = capacity, len(samples)
            samples.append([])
        else:
            room, sample = rooms.pop(place)
        samples[sample].append(document)
        insort(rooms, (room - length, sample))
    return samples
