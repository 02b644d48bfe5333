"""Which evaluated documents and items nearly occur in training: those that share long runs of tokens with it."""

from collections.abc import Iterable, Iterator

import numpy as np

from training.data.batches.corpus import Corpus, Span

RUN_TOKENS = 16  # a power of two; about 12 words
# Memory is bounded by these two: the runs that are looked for.
RUNS_PER_DOCUMENT, MOST_DOCUMENTS = 32, 50_000
READ_PER_DOCUMENT = 1 << 16
# Training data is read in full up to this many tokens, and in evenly spread blocks above it.
SCANNED_TOKENS, BLOCK = 2_000_000_000, 1 << 18
FILTER_BITS = 24
_MULTIPLIER = 0x9E3779B97F4A7C15


def find_near_copies(corpora: list[Corpus], training: list[Corpus]) -> list[np.ndarray]:
    """For each corpus, which of its first documents have at least half of their runs in the training data."""
    firsts = (map(corpus.document, range(min(corpus.documents, MOST_DOCUMENTS))) for corpus in corpora)
    return _mostly_in(training, [_numbered(map(_runs_of_document, documents)) for documents in firsts])


def find_leaked(items: list[list[int]], training: list[Corpus]) -> np.ndarray:
    """The same for texts that are given as ids."""
    return _mostly_in(training, [_numbered(_run_hashes(np.array(ids, np.int64)) for ids in items)])[0]


def _mostly_in(training: list[Corpus], sought: list[tuple[np.ndarray, np.ndarray]]) -> list[np.ndarray]:
    distinct = np.unique(np.concatenate([np.zeros(0, np.uint64), *(hashes for hashes, _ in sought)]))
    seen, may_be_sought = np.zeros(len(distinct), bool), np.zeros(1 << FILTER_BITS, bool)
    may_be_sought[distinct >> np.uint64(64 - FILTER_BITS)] = True
    for ids in _blocks(training) if len(distinct) else ():
        hashes = _run_hashes(ids)
        hashes = hashes[may_be_sought[hashes >> np.uint64(64 - FILTER_BITS)]]
        places = np.searchsorted(distinct, hashes).clip(max=len(distinct) - 1)
        seen[places[distinct[places] == hashes]] = True
    copies = []
    for hashes, owners in sought:
        found, runs = np.bincount(owners, seen[np.searchsorted(distinct, hashes)]), np.bincount(owners)
        copies.append(np.flatnonzero((runs > 0) & (2 * found >= runs)) - 1)
    return copies


def _runs_of_document(document: Span) -> np.ndarray:
    shard, start, stop = document
    stop = min(stop, start + READ_PER_DOCUMENT)
    hashes = _run_hashes(shard.file.tokens.read(start, stop))
    if shard.mask and len(hashes):  # all conversations may share a system prompt
        return hashes[np.convolve(shard.mask.read(start, stop), np.ones(RUN_TOKENS, int), "valid") == RUN_TOKENS]
    return hashes


def _numbered(documents: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Hashes of runs from all over each document, and the number of the document that each is from."""
    chosen = [np.zeros(0, np.uint64)]
    chosen += [hashes[:: max(1, -(-len(hashes) // RUNS_PER_DOCUMENT))].copy() for hashes in documents]
    return np.concatenate(chosen), np.repeat(np.arange(len(chosen)), list(map(len, chosen)))


def _run_hashes(ids: np.ndarray) -> np.ndarray:
    """One for each place at which a run begins. Each pass doubles the tokens that a hash covers."""
    hashes, covered = ids.astype(np.uint64), 1
    while covered < RUN_TOKENS:
        hashes = hashes[:-covered] * np.uint64(pow(_MULTIPLIER, covered, 2**64)) + hashes[covered:]
        covered *= 2
    return hashes * np.uint64(_MULTIPLIER)


def _blocks(training: list[Corpus]) -> Iterator[np.ndarray]:
    stride = BLOCK * -(-sum(corpus.tokens for corpus in training) // SCANNED_TOKENS)
    for corpus in training:
        for start in range(0, corpus.tokens, stride):
            spans = corpus.spans(start, min(start + BLOCK + RUN_TOKENS - 1, corpus.tokens))
            yield np.concatenate([shard.file.tokens.read(first, last) for shard, first, last in spans], dtype=np.int64)
