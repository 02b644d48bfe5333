"""The training or the held-out documents of a source, as one stream of tokens."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from training.data.batches.shards import DOCUMENTS, TOKENS, Shard, open_shards
from training.settings.resolved import SourceTokens


class Span(NamedTuple):
    """Consecutive tokens of one shard."""

    shard: Shard
    start: int
    stop: int


class Part:
    """The training documents of one shard, or its held-out ones."""

    def __init__(self, shard: Shard, holdout: float, held_out: bool) -> None:
        self.shard, self.held_out = shard, held_out
        self.held_out_documents, tokens = shard.held_out_size(holdout)
        self.size = (self.held_out_documents, tokens)
        if not held_out:
            self.size = (shard.size[DOCUMENTS] - self.held_out_documents, shard.size[TOKENS] - tokens)

    def runs(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each run of consecutive documents begins: within the shard, and within this part."""
        runs = self.shard.held_out_runs(self.held_out_documents)
        if not self.held_out:
            runs = np.concatenate([[(0, 0)], runs.reshape(-1, 2), [self.shard.size]]).reshape(-1, 2, 2)
        sizes = runs[:, 1] - runs[:, 0]
        return runs[:, 0].T.copy(), np.concatenate([[(0, 0)], sizes.cumsum(axis=0)]).T.copy()


class Corpus:
    def __init__(self, source: SourceTokens, holdout: float = 0, held_out: bool = False) -> None:
        self.parts = [Part(shard, holdout, held_out) for shard in open_shards(source)]
        self.supervised = source.supervised
        self.before = [list(accumulate((part.size[unit] for part in self.parts), initial=0)) for unit in (0, 1)]
        self.documents, self.tokens = self.before[DOCUMENTS][-1], self.before[TOKENS][-1]
        self._runs = lru_cache(maxsize=256)(Part.runs)
        if source.max_tokens and not held_out and source.max_tokens < self.tokens:
            self._cut_to(source.max_tokens)

    def _cut_to(self, tokens: int) -> None:
        """Plain text is cut anywhere. Examples stay whole, and so do the two answers of a pair."""
        last = bisect_left(self.before[TOKENS], tokens) - 1
        first_document, first_token = (places[last] for places in self.before)
        ends = first_token + self.lengths(first_document, self.before[DOCUMENTS][last + 1]).cumsum()
        self.parts, self.tokens = self.parts[: last + 1], tokens
        self.documents = first_document + int(ends.searchsorted(tokens)) + 1
        if self.supervised:
            self.documents = (first_document + int(ends.searchsorted(tokens, "right"))) // 2 * 2
            self.tokens = first_token + int(self.lengths(first_document, self.documents).sum())

    def document(self, index: int) -> Span:
        shard, document, _ = self._locate(index, DOCUMENTS)
        return Span(shard, shard.file.start_of(document), shard.file.start_of(document + 1))

    def lengths(self, start: int, stop: int) -> np.ndarray:
        """Of the documents from `start` to `stop`."""
        found = [np.zeros(0, np.int64)]
        while start < stop:
            shard, document, available = self._locate(start, DOCUMENTS)
            found.append(shard.file.document_lengths(document, document + min(available, stop - start)))
            start += len(found[-1])
        return np.concatenate(found)

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        """Where the stream's tokens from `start` to `stop` lie."""
        while start < stop:
            shard, position, available = self._locate(start, TOKENS)
            count = min(available, stop - start)
            yield Span(shard, position, position + count)
            start += count

    def without(self, documents: np.ndarray | list[int]) -> "Corpus":
        """`documents` are the numbers of those to leave out, in ascending order."""
        return Subset(self, np.asarray(documents)) if len(documents) else self

    def _locate(self, position: int, unit: int) -> tuple[Shard, int, int]:
        """For a document or token of the stream: its shard, its place there, and how many follow without a gap."""
        index = bisect_right(self.before[unit], position) - 1
        position -= self.before[unit][index]
        in_shard, in_part = (places[unit] for places in self._runs(self.parts[index]))
        run = np.searchsorted(in_part, position, side="right") - 1
        return self.parts[index].shard, int(in_shard[run] + position - in_part[run]), int(in_part[run + 1] - position)


class Subset(Corpus):
    """A corpus without some documents. The others, and their tokens, are numbered without gaps."""

    def __init__(self, whole: Corpus, left_out: np.ndarray) -> None:
        self.whole, self.left_out, self.parts, self.supervised = whole, left_out, whole.parts, whole.supervised
        lengths = whole.lengths(0, int(left_out[-1]) + 1)
        self._skipped = np.concatenate([[0], lengths[left_out].cumsum()])
        self._gap_at_document = left_out - np.arange(len(left_out))
        self._gap_at_token = lengths.cumsum()[left_out] - self._skipped[1:]
        self.documents, self.tokens = whole.documents - len(left_out), whole.tokens - int(self._skipped[-1])

    def document(self, index: int) -> Span:
        return self.whole.document(index + int(self._gap_at_document.searchsorted(index, "right")))

    def lengths(self, start: int, stop: int) -> np.ndarray:
        numbers = (own := np.arange(start, stop)) + self._gap_at_document.searchsorted(own, "right")
        return self.whole.lengths(int(numbers[0]), int(numbers[-1]) + 1)[numbers - numbers[0]] if len(own) else own

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        while start < stop:
            gaps = int(self._gap_at_token.searchsorted(start, "right"))
            end, skipped = min([stop, *self._gap_at_token[gaps : gaps + 1].tolist()]), int(self._skipped[gaps])
            yield from self.whole.spans(start + skipped, end + skipped)
            start = end
