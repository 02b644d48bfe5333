"""Runs the data stages on files in a folder, as the workflow does."""

import json
import random
import struct
from itertools import accumulate

import numpy as np

from training.data.batches.batches import TrainingBatches
from training.data.batches.corpus import Corpus
from training.data.reading.files import DataFile, source_files
from training.data.reading.pieces import cut
from training.fingerprint import file_digest, fingerprint
from training.launch.stages import tokenize
from training.settings.data import Data
from training.settings.resolved import DataSpec, SourceTokens
from training.store.hashes import stamp

WORDS = ["the", "cat", "sat", "on", "a", "mat", "café", "naïve", "中文", "1984", "it's", "dog,", '"quoted"', "end."]


def prose(count, seed=0, longest=30):
    """Distinct documents of uneven length."""
    rng = random.Random(seed)
    return [" ".join([f"{seed}-{n}", *rng.choices(WORDS, k=rng.randint(1, longest))]) for n in range(count)]


def write_jsonl(path, records):
    records = [{"text": record} if isinstance(record, str) else record for record in records]
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")
    return path.name


def write_megatron(prefix, documents, dtype="<i4", code=4):
    """Each document is a list of sequences. Follows Megatron's description of the format, not our writer."""
    sequences = [sequence for document in documents for sequence in document]
    lengths = [len(sequence) for sequence in sequences]
    offsets = [start * np.dtype(dtype).itemsize for start in accumulate(lengths[:-1], initial=0)]
    borders = list(accumulate(map(len, documents), initial=0))
    layout = f"<QBQQ{len(lengths)}i{len(lengths)}q{len(borders)}q"
    index = struct.pack(layout, 1, code, len(lengths), len(borders), *lengths, *offsets, *borders)
    prefix.with_suffix(".idx").write_bytes(b"MMIDIDX\0\0" + index)
    np.concatenate(sequences).astype(dtype).tofile(prefix.with_suffix(".bin"))


def data_files(source, root, name="a"):
    paths = source_files(name, source, root)
    return [DataFile(path=str(path), size=path.stat().st_size, sha256=file_digest(path)) for path in paths]


def build(root, tokenizer, seed=1, batch_size=4, **settings):
    data = Data(**settings)
    sources = {}
    for name, source in data.sources.items():
        files = data_files(source, root, name)
        pieces = cut(source, files, data.piece_bytes)
        entries = [root / ".store" / fingerprint(each.identity(), source.reading(), str(tokenizer)) for each in pieces]
        if jobs := list(zip(pieces, entries, strict=True)):
            tokenize.run(source, tokenizer, tokenizer, jobs, {file.path: stamp(file.path) for file in files}, {}, {})
        prefixes = [file.path.removesuffix(".idx") for file in files if file.path.endswith(".idx")]
        flat = {
            str(entry): each.paths()[0] for each, entry in zip(pieces, entries, strict=True) if each.is_read_in_place
        }
        supervised = source.supervised or (source.format == "tokens" and not flat)
        sources[name] = SourceTokens(
            entries=list(map(str, entries)), megatron=prefixes, supervised=supervised, in_place=flat
        )
    return DataSpec(settings=data, sources=sources, tokenizer=str(tokenizer), seed=seed, global_batch_size=batch_size)


def documents(corpus):
    spans = map(corpus.document, range(corpus.documents))
    return [shard.file.tokens.read(start, stop).tolist() for shard, start, stop in spans]


def tokenized(root, tokenizer, piece_bytes=10**8, **source):
    return documents(Corpus(build(root, tokenizer, sources={"a": source}, piece_bytes=piece_bytes).sources["a"]))


def expected_ids(reference, texts):
    encoded = reference(list(texts), add_special_tokens=False, split_special_tokens=True)["input_ids"]
    return [[*ids, reference.eos_token_id] for ids in encoded]


class NumberedBatches(TrainingBatches):
    """Takes a batch by its number from 0, as in a run whose batches all have one size."""

    def micro_batch(self, number, first_row, rows):
        return super().micro_batch(self._rows_of(number), first_row, rows)

    def counts(self, number):
        return super().counts(self._rows_of(number))

    def positions(self, number):
        return super().positions(self._rows_of(number))

    @property
    def batches_per_epoch(self):
        return max(sum(map(len, self.samples.values())) // self.size, 1)

    def _rows_of(self, number):
        return range(number * self.size * self.repeats, (number + 1) * self.size * self.repeats)
