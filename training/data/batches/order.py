"""The order in which one source gives its samples: each once per epoch, shuffled anew every time."""

import hashlib
from functools import lru_cache

import numpy as np

from training.data.batches.samples import Sample, Samples, input_tokens

# With padding, this many batches' worth of samples are sorted by length together.
WINDOW_BATCHES = 16
FEISTEL_ROUNDS = 8


class SourceOrder:
    def __init__(self, samples: Samples, key: str, batch_size: int) -> None:
        self.samples, self.key, self.batch_size = samples, key, batch_size
        self._window = lru_cache(maxsize=2)(self._arrange)

    def __getitem__(self, position: int) -> Sample:
        size, span = len(self.samples), WINDOW_BATCHES * self.batch_size
        epoch_start, window_start = position - position % size, position - position % span
        start, stop = max(epoch_start, window_start), min(epoch_start + size, window_start + span)
        return self.samples[self._window(start, stop)[position - start]]

    def _arrange(self, start: int, stop: int) -> list[int]:
        """The samples at these positions, which lie within one epoch."""
        size, positions = len(self.samples), np.arange(start, stop)
        indices = permute(positions % size, size, f"{self.key}/epoch {start // size}")
        if self.samples.padded:
            lengths = [input_tokens(self.samples[index]) for index in indices.tolist()]
            batches = positions // self.batch_size % WINDOW_BATCHES
            length_ranks = permute(batches, WINDOW_BATCHES, f"{self.key}/window {start}")
            indices[np.argsort(length_ranks, kind="stable")] = indices[np.argsort(lengths, kind="stable")]
        return indices.tolist()


def permute(positions: np.ndarray, size: int, key: str) -> np.ndarray:
    """What the shuffle of range(size) named by `key` has at these positions.

    It is computed, since an index would be as long as the corpus: a Feistel network permutes the next power of four,
    and values beyond `size` go through it again.
    """
    round_keys = np.frombuffer(hashlib.shake_128(key.encode()).digest(8 * FEISTEL_ROUNDS), "<u8")
    half = max(((size - 1).bit_length() + 1) // 2, 2)
    low_bits = (1 << half) - 1
    values = positions.astype(np.uint64)
    pending = np.ones(len(values), bool)
    while pending.any():
        left, right = values[pending] >> half, values[pending] & low_bits
        for round_key in round_keys:
            left, right = right, left ^ (_mix(right + round_key) & low_bits)
        values[pending] = left << half | right
        pending = values >= size
    return values.astype(np.int64)


def _mix(values: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64."""
    values = (values ^ values >> 30) * 0xBF58476D1CE4E5B9
    values = (values ^ values >> 27) * 0x94D049BB133111EB
    return values ^ values >> 31
