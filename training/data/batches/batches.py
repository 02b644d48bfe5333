"""Training batches as a pure function of their place in the run."""

from functools import lru_cache

from training.data.batches.corpus import Corpus
from training.data.batches.mixture import Mixture
from training.data.batches.order import SourceOrder
from training.data.batches.samples import AnswerPair, MicroBatch, Sample, Samples, input_tokens, learned, stack
from training.errors import UserError
from training.settings.resolved import DataSpec


class TrainingBatches:
    """A batch is a range of the run's rows. `start_positions` are the samples that the run before took."""

    def __init__(self, spec: DataSpec, start_positions: dict[str, int] | None = None) -> None:
        self.settings, self.size, self.repeats = spec.settings, spec.global_batch_size // spec.repeats, spec.repeats
        self.start_positions = dict(start_positions or {})
        self.samples = {name: _training_samples(spec, name) for name in self.settings.training_sources()}
        self.orders = {name: SourceOrder(each, f"{spec.seed}/{name}", self.size) for name, each in self.samples.items()}
        self.mixture = self.mixed_by(self.settings.mixture)
        self._all_learned = not any(spec.sources[name].supervised for name in self.samples)
        self.rows = lru_cache(maxsize=4)(self._find_rows)

    def mixed_by(self, weights: dict[str, float] | list[str]) -> Mixture:
        """A list means by size."""
        return Mixture(
            {name: weights[name] if isinstance(weights, dict) else len(own) for name, own in self.samples.items()}
        )

    def micro_batch(self, batch: range, first_row: int, rows: int) -> MicroBatch:
        return stack(self.rows(batch)[first_row : first_row + rows], self.settings)

    def counts(self, batch: range) -> tuple[int, int]:
        """Of a whole global batch: its `MicroBatch.terms`, and its input tokens without padding."""
        if self._all_learned and self.settings.training_batching == "packing":
            return (len(self._samples_of(batch)) * self.settings.sequence_length,) * 2
        rows = self.rows(batch)
        terms = sum(1 if isinstance(row, AnswerPair) else int(learned(row).sum()) for row in rows)
        return terms, sum(map(input_tokens, rows))

    def positions(self, batch: range) -> dict[str, int]:
        """The samples taken from each source before this batch."""
        taken = self.mixture.taken(self._samples_of(batch).start)
        return self.start_positions | {name: self.start_positions.get(name, 0) + taken[name] for name in taken}

    def _samples_of(self, batch: range) -> range:
        return range(batch.start // self.repeats, batch.stop // self.repeats)

    def _find_rows(self, batch: range) -> list[Sample]:
        samples = self._samples_of(batch)
        draws = self.mixture.draws(samples.start, len(samples))
        rows = [self.orders[name][self.start_positions.get(name, 0) + number] for name, number in draws]
        rows.sort(key=input_tokens, reverse=True)  # Neighbours share a micro-batch, and so its padding.
        return [row for row in rows for _ in range(self.repeats)]


def _training_samples(spec: DataSpec, name: str) -> Samples:
    settings = spec.settings
    samples = Samples(Corpus(spec.sources[name], settings.holdout), settings, settings.batching_of(name))
    if not len(samples):
        raise UserError(
            f"data.sources.{name}: {samples.corpus.documents} documents with {samples.corpus.tokens} tokens"
            f"{' are left after data.holdout' if settings.holdout else ''}: "
            f"too few for one sample of data.sequence_length {settings.sequence_length}"
        )
    return samples
