"""From the losses of single tokens to those of the documents that they belong to."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from training.data.batch_text import beginning_of
from training.data.batches.samples import learned
from training.evaluation.scores.sets import EvaluationSet, document_records
from training.store.run.items import as_cell

Share = tuple[int, float, int]
"""A document's number, and the summed loss and the count of its tokens within one micro-batch."""


class DocumentLosses:
    def __init__(self, chosen: EvaluationSet) -> None:
        self._samples, self._corpus = chosen.samples, chosen.corpus
        self._lengths = self._corpus.lengths(0, self._corpus.documents)
        self._ends = self._lengths.cumsum()

    def shares(self, rows: range, by_token: list[float]) -> list[Share]:
        numbers, which = np.unique(np.concatenate(list(map(self._owners, rows))), return_inverse=True)
        return list(
            zip(numbers.tolist(), np.bincount(which, by_token).tolist(), np.bincount(which).tolist(), strict=True)
        )

    def _owners(self, row: int) -> np.ndarray:
        """The document of each of a sample's supervised tokens."""
        samples, sample = self._samples, self._samples[row]
        if samples.packed:
            owners = self._ends.searchsorted(row * samples.length + np.arange(samples.length + 1), "right")
        else:
            owners = np.repeat(samples.documents_in(row), [stop - start for _, start, stop in sample])
        return owners[1:][learned(sample)]

    def rows(self, shares: Iterable[Share], source: str, metric: str, tokenizer: Path) -> list[dict[str, Any]]:
        """A document goes by the hash of its text, and so is known again under any tokenizer. Token files have none."""
        totals: dict[int, tuple[float, int]] = {}
        for number, loss, tokens in shares:
            before = totals.get(number, (0.0, 0))
            totals[number] = before[0] + loss, before[1] + tokens
        records, rows = list(document_records(self._corpus)), []
        known = np.concatenate(records) if records else None
        for number, (loss, tokens) in sorted(totals.items()):
            document = self._corpus.document(number)
            item, size = f"{Path(document.shard.prefix).name}:{document.start}", None
            if known is not None:
                record = known[number]
                targets = min(int(record["learned_tokens"]), int(record["tokens"]) - (not self._samples.packed))
                item, size = f"{record['hash']:016x}", int(record["learned_bytes"]) * tokens / targets or None
            figures = {"value": loss / tokens, "tokens": tokens, "bytes": size}
            rows.append({"source": source, "item": item, "metric": metric, **figures})
            rows[-1]["text"] = as_cell(beginning_of(document, tokenizer))
        return rows
