"""Cutting a corpus into samples, and stacking samples into a micro-batch."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from training.data.batches.corpus import Corpus, Span
from training.data.batches.whole import WholePacking
from training.settings.data import Data

NO_LOSS = -100

Sample = list[Span]  # Its tokens but the last are the inputs; its tokens but the first, the targets.


class Sampled(NamedTuple):
    """For rows that the model has written itself. Each is an array or tensor with a value for each target."""

    advantages: Any
    log_probs: Any
    """As the sampler had them."""
    reference: Any
    """The same under the starting model, if there is a KL term."""


@dataclass(frozen=True)
class MicroBatch:
    """int64 arrays of shape (rows, width). Padding is on the right and has no targets, so it needs no mask."""

    input_ids: np.ndarray
    targets: np.ndarray  # Already shifted.
    position_ids: np.ndarray | None  # Only where documents are isolated.
    is_paired: bool = False  # Then the rows are a chosen answer, its rejected one, the next chosen answer, and so on.
    reference: np.ndarray | None = None  # For pairs, each row's log-probability under the starting model.
    sampled: Sampled | None = None

    @property
    def terms(self) -> int:
        """What a loss is averaged over: its pairs, or else its supervised tokens."""
        return len(self.targets) // 2 if self.is_paired else int(np.count_nonzero(self.targets != NO_LOSS))


class WholeDocuments(Sample):
    """A sample in which each span is a document, whose first token is no target."""


class AnswerPair(Sample):
    """A sample of two documents, the chosen and the rejected answer. Each becomes a row."""


class Samples:
    def __init__(self, corpus: Corpus, settings: Data, batching: str) -> None:
        self.packed, self.padded, self.paired = batching == "packing", batching == "padding", settings.has_pairs
        self.kind = settings.sample
        self.corpus = corpus if self.packed else corpus.without(too_long(corpus, settings))
        self.length, self.left_out = settings.sequence_length, corpus.documents - self.corpus.documents
        self._whole = WholePacking(self.corpus, self.length + 1) if batching == "whole" else None

    def __len__(self) -> int:
        if self._whole is not None:
            return len(self._whole)
        if self.paired:
            return self.corpus.documents // 2
        return max(self.corpus.tokens - 1, 0) // self.length if self.packed else self.corpus.documents

    def __getitem__(self, index: int) -> Sample:
        if self.packed:
            return list(self.corpus.spans(index * self.length, (index + 1) * self.length + 1))
        documents = map(self.corpus.document, self.documents_in(index))
        spans = [Span(shard, start, min(stop, start + self.length + 1)) for shard, start, stop in documents]
        return AnswerPair(spans) if self.paired else spans if self.padded else WholeDocuments(spans)

    def documents_in(self, index: int) -> list[int]:
        """The numbers of a sample's documents. Not for `packing`, which cuts across them."""
        if self.paired:
            return [2 * index, 2 * index + 1]
        return [index] if self._whole is None else self._whole[index]


def too_long(corpus: Corpus, settings: Data) -> np.ndarray:
    """The numbers of the examples that would lose their end. Plain text has no end to learn, and is cut."""
    lengths = corpus.lengths(0, corpus.documents if corpus.supervised else 0)
    return in_whole_pairs(np.flatnonzero(lengths > settings.sequence_length + 1), settings)


def in_whole_pairs(documents: np.ndarray, settings: Data) -> np.ndarray:
    """With the other answer of each pair."""
    return np.union1d(documents, documents ^ 1) if settings.has_pairs else documents


def input_tokens(sample: Sample) -> int:
    rows = 2 if isinstance(sample, AnswerPair) else 1
    return max(sum(stop - start for _, start, stop in sample) - rows, 0)


def rows_of(sample: Sample) -> list[Sample]:
    return [[answer] for answer in sample] if isinstance(sample, AnswerPair) else [sample]


def learned(sample: Sample) -> np.ndarray:
    """Which of the sample's targets carry loss."""
    masks = [
        shard.mask.read(start, stop) if shard.mask else np.ones(stop - start, bool) for shard, start, stop in sample
    ]
    if isinstance(sample, WholeDocuments):
        masks = [np.append(False, mask[1:]) for mask in masks if len(mask)]
    return np.concatenate([*masks, np.zeros(0, bool)])[1:]


def stack(samples: list[Sample], settings: Data) -> MicroBatch:
    is_paired = any(isinstance(sample, AnswerPair) for sample in samples)
    samples = [row for sample in samples for row in rows_of(sample)]
    shape = (len(samples), max([1, *map(input_tokens, samples)]))
    input_ids, targets = np.zeros(shape, np.int64), np.full(shape, NO_LOSS, np.int64)
    for row, sample in enumerate(samples):
        tokens = np.concatenate([shard.file.tokens.read(start, stop) for shard, start, stop in sample], dtype=np.int64)
        width = input_tokens(sample)
        input_ids[row, :width] = tokens[:-1]
        targets[row, :width] = np.where(learned(sample), tokens[1:], NO_LOSS)
    positions = np.array([_positions(sample, shape[1]) for sample in samples], np.int64) if settings.isolates else None
    return MicroBatch(input_ids, targets, positions, is_paired)


def _positions(sample: Sample, width: int) -> np.ndarray:
    document_start = np.zeros(width + 1, np.int64)
    offset = 0
    for shard, start, stop in sample:
        starts = shard.file.starts_between(start, stop) - start + offset
        document_start[starts] = starts
        offset += stop - start
    return np.arange(width) - np.maximum.accumulate(document_start[:width])
