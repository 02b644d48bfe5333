"""Validation and test sets: the first samples of a source, in file order."""

from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from training.data.batches.corpus import Corpus, Subset
from training.data.batches.samples import MicroBatch, Samples, stack
from training.data.batches.shards import DOCUMENTS, StoredShard
from training.errors import UserError
from training.settings.data import Data
from training.settings.resolved import DataSpec
from training.store.entries import is_whole
from training.store.files import read_json
from training.store.ranking import UNSEEN
from training.store.run.items import SEEN
from training.store.run.spec import RunSpec, Split

Seen = dict[str, list[int]]
"""By source, the numbers of the documents that training sees too, or nearly."""


class EvaluationSet:
    def __init__(self, corpus: Corpus, settings: Data, name: str, limit: int | None) -> None:
        self.settings, self.samples = settings, Samples(corpus, settings, settings.batching_of(name))
        self.corpus = self.samples.corpus
        self.count = len(self.samples) if limit is None else min(limit, len(self.samples))

    def __len__(self) -> int:
        return self.count

    def micro_batch(self, first_row: int, rows: int) -> MicroBatch:
        """The last one may have fewer rows."""
        return stack([self.samples[row] for row in range(first_row, min(first_row + rows, self.count))], self.settings)

    @cached_property
    def bytes_per_token(self) -> float | None:
        """Bytes of text per token with loss, in the documents that the set draws on. Megatron data has no text."""
        packed = self.samples.packed
        size = tokens = passed = 0
        chosen = [] if packed else [each for index in range(self.count) for each in self.samples.documents_in(index)]
        left = self.count * self.settings.sequence_length + 1 if packed else max(chosen, default=-1) + 1
        for records in document_records(self.corpus):
            amounts = records["tokens"] if packed else np.ones(len(records), int)
            numbers, passed = passed + np.arange(len(records)), passed + len(records)
            used = records[amounts.cumsum() - amounts < left if packed else np.isin(numbers, chosen)]
            size += int(used["learned_bytes"].sum())
            # Unless another document precedes it, a document's first token is no target.
            tokens += int(np.minimum(used["learned_tokens"], used["tokens"] - (not packed)).sum())
            if (left := left - int(amounts.sum())) <= 0:
                break
        return size / tokens if size and tokens else None


def evaluated_corpora(spec: DataSpec, split: Split) -> dict[str, Corpus]:
    """By source name. With a holdout, each training source's held-out part is validated on."""
    settings = spec.settings
    held_out = settings.training_sources() if split == "validation" and settings.holdout else []
    corpora = {name: Corpus(spec.sources[name], settings.holdout, held_out=True) for name in held_out}
    corpora |= {name: Corpus(spec.sources[name]) for name in getattr(settings, split) if name not in held_out}
    return dict(sorted(corpora.items()))


def evaluation_sets(
    spec: DataSpec, split: Split, samples: int | None, seen: Seen | None = None
) -> dict[str, EvaluationSet]:
    """A holdout is without what training sees. A named source stays whole, to be compared with others' figures."""
    sets = {}
    for name, corpus in evaluated_corpora(spec, split).items():
        kept = corpus.without((seen or {}).get(name, [])) if is_held_out(corpus) else corpus
        sets[name] = EvaluationSet(kept, spec.settings, name, samples)
    return sets


def measured_sets(
    spec: RunSpec, split: Split, without: Collection[str] = ()
) -> Iterator[tuple[str, str, EvaluationSet]]:
    """Each with the prefix of its metrics, and its source."""
    seen, samples = read_seen(spec.check, split), spec.settings.evaluation.samples
    for source, chosen in evaluation_sets(spec.data, split, samples, seen).items():
        if source not in without:
            yield "", source, chosen
    # Of the named sources of which training sees a part, the other part.
    for source, corpus in evaluated_corpora(spec.data, split).items() if seen else ():
        if source in seen and source not in without and not is_held_out(corpus):
            yield UNSEEN, source, EvaluationSet(corpus.without(seen[source]), spec.data.settings, source, samples)


def read_seen(check: Path, split: Split) -> Seen:
    """The check has found them."""
    if not is_whole(check):
        raise UserError(f"{check} is no longer in the store; run the same command again")
    return read_json(check / SEEN, {}).get(split, {})


def is_held_out(corpus: Corpus) -> bool:
    return any(part.held_out for part in corpus.parts)


def document_records(corpus: Corpus, in_order: bool = True) -> Iterator[np.ndarray]:
    """The DOCUMENT records of a corpus, a shard at a time. Megatron data has none."""
    if isinstance(corpus, Subset):
        passed = 0
        for records in document_records(corpus.whole):
            yield records[~np.isin(passed + np.arange(len(records)), corpus.left_out)]
            passed += len(records)
        return
    for part, before in zip(corpus.parts, corpus.before[DOCUMENTS], strict=False):
        if isinstance(part.shard, StoredShard):
            table, border, wanted = part.shard.table, part.held_out_documents, max(corpus.documents - before, 0)
            records = table.read(0, border) if part.held_out else table.read(border, table.length)
            yield records[np.argsort(records["index"])[:wanted]] if in_order or wanted < len(records) else records
