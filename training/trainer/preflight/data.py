"""The check stage: what a run will take from its data, and what is wrong with it, before a device is asked for."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from training.data.batch_text import render_document
from training.data.batches.batches import TrainingBatches
from training.data.batches.corpus import Corpus
from training.data.batches.samples import Samples, in_whole_pairs, learned, too_long
from training.data.batches.shards import DOCUMENTS, ForeignShard, read_summary
from training.data.curation.selection import counts_by_step
from training.errors import UserError
from training.evaluation.scores.overlap import find_near_copies
from training.evaluation.scores.sets import EvaluationSet, Seen, document_records, evaluated_corpora, is_held_out
from training.settings.data import Data
from training.settings.resolved import DataSpec
from training.store.run.spec import Split
from training.trainer.preflight.remarks import data_warnings, require_all_read

# Per source, ids are read in full up to this many, and at evenly spread places above it.
SCANNED_TOKENS = 200_000_000
SCANNED_ROWS = 1000
BLOCK = 1 << 16
SPLITS: tuple[Split, ...] = ("validation", "test")


class DataCheck:
    """Reads the data once, for any number of runs that differ in their model, weights, batch size or length."""

    def __init__(self, spec: DataSpec, evaluation_samples: int | None) -> None:
        settings = spec.settings
        evaluated = {
            (split, name): corpus for split in SPLITS for name, corpus in evaluated_corpora(spec, split).items()
        }
        self._curation: list[dict[str, Any]] = []
        for name in dict.fromkeys([*settings.training_sources(), *(name for _, name in evaluated)]):
            self._curation += _curation_of(name, spec)
            require_all_read(name, spec)
            _require_room(name, Corpus(spec.sources[name]), settings, spec.answer_tokens)
        for name in settings.training_sources():
            _require_choice_of_batching(name, Corpus(spec.sources[name]), settings)
        self._spec, self._batches = spec, TrainingBatches(spec)
        self._corpora = {name: samples.corpus for name, samples in self._batches.samples.items()}
        for name, samples in self._batches.samples.items():
            _require_answers(name, samples, len(samples))
        training, self._evaluation_rows = list(self._corpora.values()), []
        self.seen: dict[Split, Seen] = {split: {} for split in SPLITS}
        near_copies = find_near_copies(list(evaluated.values()), training)
        for ((split, name), corpus), nearly in zip(evaluated.items(), near_copies, strict=True):
            chosen = EvaluationSet(corpus, settings, name, evaluation_samples)
            _require_targets(spec, name, split, chosen)
            copies = _also_in_training(corpus, training)
            seen = in_whole_pairs(np.union1d(nearly, copies), settings)
            if len(seen) and len(unseen := EvaluationSet(corpus.without(seen), settings, name, evaluation_samples)):
                self.seen[split][name] = seen.tolist()
                if is_held_out(corpus):
                    chosen, copies, nearly = unseen, copies[:0], nearly[:0]
            counted = {"also_in_training": copies, "nearly_in_training": nearly}
            counted["set_aside"] = np.array(self.seen[split].get(name, []))
            overlap = {key: len(np.unique(numbers // settings.sample.rows)) for key, numbers in counted.items()}
            self._evaluation_rows.append(_row(spec, name, split, chosen.samples, len(chosen)) | overlap)
            self._corpora.setdefault(name, chosen.corpus)
        self._fitting_rows = math.inf
        """The smallest embedding that all ids have been found to fit."""

    def batches_per_epoch(self, batch_size: int) -> int:
        return max(sum(map(len, self._batches.samples.values())) * self._spec.repeats // batch_size, 1)

    def report(
        self, embedding_rows: int, samples: int, weights: dict[str, float] | list[str] | None = None
    ) -> dict[str, Any]:
        """For a run that takes this many samples, by these weights of the same sources."""
        spec, corpora = self._spec, self._corpora
        if embedding_rows < self._fitting_rows:
            for name, corpus in corpora.items():
                _check_ids(name, corpus, embedding_rows)
            self._fitting_rows = embedding_rows
        rows, mixture = [], self._batches.mixed_by(weights or spec.settings.mixture)
        for name, taken in mixture.taken(samples // spec.repeats).items():
            source, share = self._batches.samples[name], float(mixture.shares[name])
            rows.append(_row(spec, name, "train", source, taken) | {"share": share, "epochs": taken / len(source)})
        rows += self._evaluation_rows
        entries = {entry for name in corpora for entry in spec.sources[name].entries}
        return {
            "sources": rows,
            "curation": self._curation,
            "token_bytes": sum(file.stat().st_size for entry in entries for file in Path(entry).iterdir()),
            "warnings": list(data_warnings(spec, rows)),
            "examples": {name: _first_document(corpus, spec) for name, corpus in corpora.items()},
        }


def _first_document(corpus: Corpus, spec: DataSpec) -> str:
    document = corpus.document(0)
    end = document.stop - spec.settings.sample.is_sampled  # the model is not given the EOS after a prompt
    return render_document(document._replace(stop=end), Path(spec.tokenizer))


def _row(spec: DataSpec, name: str, role: str, samples: Samples, taken: int) -> dict[str, Any]:
    """`tokens_taken` counts input tokens; without `packing`, at the samples' mean length."""
    corpus, length = samples.corpus, samples.length
    tokens_taken, truncated = taken * length, None
    if not samples.packed:
        truncated = inputs = 0
        for start in range(0, corpus.documents, BLOCK):
            lengths = corpus.lengths(start, min(start + BLOCK, corpus.documents))
            truncated += int((lengths > length + 1).sum())
            inputs += int(lengths.clip(1, length + 1).sum())
        rows = len(samples) * samples.kind.rows
        tokens_taken = (inputs - rows) * taken // len(samples)  # a row's last token is no input
    # What the readers skipped belongs to the whole source, so a held-out part does not repeat it.
    summaries = [] if is_held_out(corpus) else [read_summary(entry) for entry in spec.sources[name].entries]
    return {
        "source": name,
        "role": role,
        "documents": corpus.documents // samples.kind.rows,
        "tokens": corpus.tokens,
        "share": None,
        "tokens_taken": tokens_taken,
        "epochs": None,
        "empty_documents": sum(each["empty_documents"] for each in summaries) if summaries else None,
        "bad_records": sum(each["bad_records"] for each in summaries) if summaries else None,
        "truncated": truncated,
        "too_long": samples.left_out // samples.kind.rows,
        "also_in_training": None,
        "nearly_in_training": None,
    }


def _curation_of(name: str, spec: DataSpec) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [{"source": name, **row} for row in counts_by_step(spec.sources[name].entries)]
    for row in rows:
        if row["documents_removed"] == row["documents_in"] > 0:
            key = f"data.sources.{name}.filter" if row["step"] == "filter" else f"data.{row['step']}"
            raise UserError(
                f"{key}: it removes all {row['documents_in']:,} documents of {name}. `samerun inspect --removed` "
                "shows why"
            )
    return rows


def _require_room(name: str, corpus: Corpus, settings: Data, answer_tokens: int) -> None:
    count = 0 if settings.batching_of(name) == "packing" else len(too_long(corpus, settings))
    if count > settings.max_too_long * corpus.documents:
        lengths = corpus.lengths(0, corpus.documents).reshape(-1, settings.sample.rows).max(axis=1) - 1 + answer_tokens
        enough = np.sort(lengths)[-1 - int(settings.max_too_long * len(lengths))]
        raise UserError(
            f"data.sequence_length: {count // settings.sample.rows:,} of the {len(lengths):,} examples of {name} "
            f"are longer than {settings.sequence_length + answer_tokens}"
            f"{' with objective.max_new_tokens' if answer_tokens else ''}, and would be left out. "
            f"{enough} would do, and {lengths.max()} takes them all. To go on without them, raise "
            f"data.max_too_long above {count / corpus.documents:.2f}"
        )


def _require_choice_of_batching(name: str, corpus: Corpus, settings: Data) -> None:
    """Rows of ids with masked labels may be single examples, or pieces of a stream that was packed elsewhere."""
    if settings.batching != "auto" or settings.sources[name].supervised or not corpus.supervised:
        return
    rows = map(corpus.document, range(0, corpus.documents, corpus.documents // SCANNED_ROWS + 1))
    if not all(learned([row]).all() for row in rows):
        raise UserError(
            f"data.batching: the `labels` of {name} mask some tokens. Set `whole` if each row is an example, which "
            "keeps it in one piece and apart from the others, or `packing` to cut across the rows"
        )


def _require_targets(spec: DataSpec, name: str, split: Split, chosen: EvaluationSet) -> None:
    corpus = chosen.corpus
    if len(chosen):
        _require_answers(name, chosen.samples, len(chosen))
        return
    found = f"{corpus.documents} documents with {corpus.tokens} tokens"
    problem = f"too few for one sample of data.sequence_length {spec.settings.sequence_length}"
    if not is_held_out(corpus):
        raise UserError(f"data.{split}: the source {name} has {found}: {problem}")
    total = sum(part.shard.size[DOCUMENTS] for part in corpus.parts)
    raise UserError(
        f"data.holdout: of the {total} documents of {name}, it takes {found}: {problem}. Raise it; "
        f"or if a plain text file is one document, set data.sources.{name}.document to paragraph or line"
    )


def _require_answers(name: str, samples: Samples, count: int) -> None:
    if not samples.kind.is_sampled and not any(learned(samples[index]).any() for index in range(count)):
        raise UserError(
            f"data.sources.{name}: no sample has a token to learn within data.sequence_length {samples.length}"
        )


def _also_in_training(corpus: Corpus, training: list[Corpus]) -> np.ndarray:
    """The numbers of the documents that are trained on too. Of Megatron data, only the very same file is recognised."""
    if is_held_out(corpus):
        return np.arange(0)  # The same hash is held out of every source.
    if any(isinstance(part.shard, ForeignShard) for part in corpus.parts):
        trained = {Path(part.shard.prefix).resolve(): part.size[DOCUMENTS] for each in training for part in each.parts}
        counts = [trained.get(Path(part.shard.prefix).resolve(), 0) for part in corpus.parts]
        return np.concatenate(
            [first + np.arange(count) for first, count in zip(corpus.before[DOCUMENTS], counts, strict=False)]
        )
    hashes = np.concatenate([records["hash"] for records in document_records(corpus)])
    distinct, which = np.unique(hashes, return_inverse=True)
    seen = np.zeros(len(distinct), bool)
    for records in (records for each in training for records in document_records(each, in_order=False)):
        places = np.searchsorted(distinct, records["hash"]).clip(max=len(distinct) - 1)
        seen[places[distinct[places] == records["hash"]]] = True
    return np.flatnonzero(seen[which])


def _check_ids(name: str, corpus: Corpus, embedding_rows: int) -> None:
    files = [part.shard.file.tokens for part in corpus.parts]
    stride = BLOCK * -(-sum(file.length for file in files) // SCANNED_TOKENS)
    for file in files:
        for start in range(0, file.length, stride):
            ids = file.read(start, min(start + BLOCK, file.length))
            if ids.min() < 0 or int(ids.max()) >= embedding_rows:
                position = int(ids.argmin() if ids.min() < 0 else ids.argmax())
                raise UserError(
                    f"data.sources.{name}: token id {ids[position]} (token {start + position} of {file.path}) is "
                    f"beyond the model's embedding of {embedding_rows} rows; use the tokenizer that fits the model, "
                    "or raise vocab_size"
                )
