"""DPO after tuning on the same file is validated on records that neither has trained on."""

import pyarrow as pa
import pyarrow.parquet
import pytest

from tests.store.migrations.release import LATEST, TO_RESULTS, run_release
from tests.support.lab import sentences
from training.data.batch_text import beginning_of
from training.data.batches.corpus import Corpus

EXAMPLES = {"path": "pairs.parquet", "prompt": "{start}", "completion": " {ideal}"}
PAIRS = {"path": "pairs.parquet", "prompt": "{start}", "chosen": " {good}", "rejected": " {bad}"}
RUNS = {
    "tuned": {"data.sources": {"text": EXAMPLES}},
    "dpo": {"from": {"run": "tuned", "load": "weights"}, "data.sources": {"text": PAIRS}, "objective": {"name": "dpo"}},
}


@pytest.fixture
def lab(new_lab):
    """Each prompt has two records, which differ only in their rejected answer."""
    lab = new_lab({"runs": RUNS, "train.steps": 1, "data.validation": [], "data.holdout": 0.2})
    lab.set({"data.sequence_length": 64, "data.batching": "padding", "evaluation.inline": True})
    records = [
        {"start": f"{number}:", "ideal": text[:21], "good": text[:20], "bad": bad}
        for number, text in enumerate(sentences(100, 3))
        for bad in ("no", "never")
    ]
    pyarrow.parquet.write_table(pa.Table.from_pylist(records), lab.folder / "pairs.parquet")
    return lab


def prompts(lab, run, *, held_out):
    data = lab.spec(run).data
    corpus = Corpus(data.sources["text"], data.settings.holdout, held_out=held_out)
    documents = map(corpus.document, range(corpus.documents))
    return [beginning_of(document, lab.folder / data.tokenizer).partition(":")[0] for document in documents]


def test_the_same_records_are_held_out_and_none_is_taken_for_a_copy(lab):
    lab.set({"runs.dpo": RUNS["dpo"] | {"data.dedup": "exact"}})
    lab.run(("train_tokenizer", "survey", "deduplicate", "tokenize"))
    held_out, trained = (prompts(lab, "dpo", held_out=each) for each in (True, False))
    assert set(held_out) == set(prompts(lab, "tuned", held_out=True)) and len(set(held_out)) > 10
    assert len(held_out) + len(trained) == 2 * 200


@pytest.mark.slow
@pytest.mark.parametrize("release", [LATEST], indirect=True)
def test_a_released_run_that_was_validated_on_learned_records_is_stale_unless_it_is_kept(release, lab, capsys):
    run_release(release, lab, *TO_RESULTS)
    lab.set({"runs.dpo": RUNS["dpo"] | {"from.same_holdout": False}})
    assert not [action for action in lab.stale() if action.stage == "train"]
    assert set(prompts(lab, "dpo", held_out=True)) & set(prompts(lab, "tuned", held_out=False))
    lab.set({"runs": RUNS})
    lab.run(("tokenize", "check"))
    assert {action.spec.name for action in lab.stale() if action.stage == "train"} == {"dpo"}
    assert "run dpo: an earlier samerun validated it on records that the run before" in capsys.readouterr().err
