"""`batching: whole`."""

import numpy as np
import pytest

from tests.data.support import NumberedBatches, build, documents, prose, write_jsonl
from training.data.batches import whole
from training.data.batches.corpus import Corpus
from training.data.batches.samples import NO_LOSS
from training.evaluation.scores.sets import evaluation_sets
from training.trainer.preflight.data import DataCheck

LENGTH = 200


def examples_in(batch):
    """Each document's inputs and targets, found by where its positions start again."""
    for inputs, targets, positions in zip(batch.input_ids, batch.targets, batch.position_ids, strict=True):
        for places in np.split(np.arange(len(inputs)), np.flatnonzero(positions == 0)[1:]):
            learned = np.flatnonzero(targets[places] != NO_LOSS)
            places = places[: learned[-1] + 1] if len(learned) else []
            yield tuple(inputs[places].tolist()), tuple(targets[places].tolist())


@pytest.mark.parametrize("source", [{}, {"prompt": "Say {q}:", "completion": " {text}"}], ids=["text", "supervised"])
def test_each_example_comes_once_whole_and_with_the_targets_of_padding(tmp_path, tokenizer, monkeypatch, source):
    monkeypatch.setattr(whole, "WINDOW_DOCUMENTS", 150)
    path = write_jsonl(tmp_path / "a.jsonl", [{"q": number, "text": text} for number, text in enumerate(prose(400))])
    seen, ratios = {}, {}
    for batching in ("whole", "padding"):
        settings = {"batching": batching, "isolate_documents": batching == "padding", "holdout": 0.1}
        spec = build(
            tmp_path,
            tokenizer,
            batch_size=1,
            sources={"a": {"path": path, **source}},
            sequence_length=LENGTH,
            **settings,
        )
        batches = NumberedBatches(spec)
        rows = [batches.micro_batch(number, 0, 1) for number in range(batches.batches_per_epoch)]
        seen[batching] = sorted(example for row in rows for example in examples_in(row) if example[0])
        ratios[batching] = evaluation_sets(spec, "validation", None)["a"].bytes_per_token
        if batching == "whole":
            inputs = sum(row.input_ids.size for row in rows)
            assert inputs > 0.95 * LENGTH * len(rows) and max(row.input_ids.size for row in rows) <= LENGTH
            assert batches.counts(3) == ((rows[3].targets != NO_LOSS).sum(), rows[3].input_ids.size)
            assert np.array_equal(NumberedBatches(spec).micro_batch(17, 0, 1).targets, rows[17].targets)
            report = DataCheck(spec, None).report(embedding_rows=320, samples=batches.batches_per_epoch * batches.size)
            assert report["sources"][0]["tokens_taken"] == inputs
            assert ("⟦" in report["examples"]["a"]) == bool(source)
    assert seen["whole"] == seen["padding"] and ratios["whole"] == ratios["padding"]
    assert len(seen["whole"]) == len(documents(Corpus(spec.sources["a"], 0.1)))
