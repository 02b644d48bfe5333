"""Planted copies and benchmark items in real text, against what was planted and against tokenizing the clean file."""

import json
import random
import runpy
import string
from pydoc_data import topics

import pyarrow
import pyarrow.parquet
import pytest
import yaml

from tests.data.support import write_jsonl
from training.data.batches.corpus import Corpus
from training.data.batches.samples import Samples
from training.errors import UserError
from training.plan.actions import PREPARATION

UP_TO_TOKENS = PREPARATION[: PREPARATION.index("tokenize") + 1]


def shingles(text):
    words = text.split()
    return set(zip(*(words[first:] for first in range(5)), strict=False))


def jaccard(a, b):
    return len(shingles(a) & shingles(b)) / len(shingles(a) | shingles(b))


@pytest.fixture(scope="module")
def originals():
    """Stretches of Python's documentation, of which no two have much in common."""
    text = " ".join(runpy.run_path(topics.__file__)["topics"].values()).lower()
    words = "".join(each if each in string.ascii_lowercase else " " for each in text).split()
    found, seen = [], set()
    for first in range(0, len(words) - 150, 150):
        if len((own := shingles(document := " ".join(words[first : first + 150]))) & seen) < 50:
            found.append(document)
        seen |= own
    return found


def near_copy(text, seed):
    """With as many words changed at the end as keep the similarity at 0.85."""
    words, pick = text.split(), random.Random(seed)
    for place in reversed(range(len(words))):
        changed = [*words[:place], "".join(pick.choices(string.ascii_lowercase, k=7)), *words[place + 1 :]]
        if jaccard(text, " ".join(changed)) < 0.85:
            return " ".join(words)
        words = changed


def write_texts(lab, name, texts):
    write_jsonl(lab.folder / name, [{"text": text} for text in texts])


def documents(lab, name="text", **options):
    from tokenizers import Tokenizer

    data = lab.run(UP_TO_TOKENS).specs[0].data
    corpus, decoder = Corpus(data.sources[name], **options), Tokenizer.from_file(f"{data.tokenizer}/tokenizer.json")
    spans = map(corpus.document, range(corpus.documents))
    return [decoder.decode(shard.file.tokens.read(start, stop).tolist()) for shard, start, stop in spans]


@pytest.mark.slow
def test_planted_copies_go_and_nothing_else_however_the_corpus_is_cut(new_lab, originals):
    lab = new_lab({"data.dedup": "near", "data.sources.web": {"path": "web.jsonl"}})
    near = [near_copy(text, seed) for seed, text in enumerate(originals)]
    assert len(near) > 200 and all(0.85 <= jaccard(*pair) < 0.87 for pair in zip(originals, near, strict=True))
    write_texts(lab, "train.jsonl", [*originals, *originals[::3]])
    write_texts(lab, "web.jsonl", [*originals[1::3], *near, "the only one of its kind"])
    left = documents(lab, "web")
    assert documents(lab) == originals
    assert left[-1] == "the only one of its kind" and set(left[:-1]) <= set(near) and len(left) - 1 <= 0.05 * len(near)
    for piece_bytes in (30_000, 111_111):
        lab.set({"data.piece_bytes": piece_bytes})
        assert sum(action.stage == "deduplicate" for action in lab.stale()) > 4
        assert (documents(lab), documents(lab, "web")) == (originals, left)
    lab.set({"data.dedup": "exact"})
    assert (documents(lab), documents(lab, "web")[:-1]) == (originals, near)


def test_a_filtered_first_copy_leaves_the_second_and_the_holdout_stays_whole(new_lab, originals):
    lab = new_lab({"data.holdout": 0.2, "data.sources.text.path": "train.parquet"})
    rows = [{"text": text, "score": score} for score in (1, 5, 9) for text in originals[:30]]
    rows += [{"text": text, "score": score} for text, score in zip(originals[30:], [1, None] * 10, strict=False)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), lab.folder / "train.parquet")
    held_out, before = documents(lab, holdout=0.2, held_out=True), lab.spec()
    lab.set({"data.dedup": "exact", "data.sources.text.filter": [{"field": "score", "min": 3}]})
    assert documents(lab, holdout=0.2) == [text for text in originals[:30] if text not in held_out]
    assert documents(lab, holdout=0.2, held_out=True) == held_out
    after = lab.spec()
    assert after.data.tokenizer == before.data.tokenizer and after.trajectory.lineage != before.trajectory.lineage


def test_the_rules_are_datatroves(new_lab, originals):
    filters = pytest.importorskip("datatrove.pipeline.filters")
    from datatrove.data import Document

    texts = [text[:2000] for text in list(runpy.run_path(topics.__file__)["topics"].values())[:20]]
    lab = new_lab()
    write_texts(lab, "train.jsonl", texts := [*texts, *originals[:2], "Rain falls on the old town today.\n" * 9])
    rules = {"gopher_quality": filters.GopherQualityFilter, "gopher_repetition": filters.GopherRepetitionFilter}
    for name, rule in (
        rules | {"c4_quality": filters.C4QualityFilter, "fineweb_quality": filters.FineWebQualityFilter}
    ).items():
        lab.set({"data.sources.text.filter": [name]})
        expected = [text for text in texts if rule().filter(Document(text, "")) is True]
        assert documents(lab) == expected != texts


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("return 1 / ('queen' not in record['text'])", r"train.jsonl:\d+: filter f.py:keep failed: ZeroDivisionError"),
        ("record['text']", "train.jsonl:1: filter f.py:keep failed: it returned None"),
        ("return False", "data.sources.text.filter: it removes all 200 documents of text"),
    ],
)
def test_a_filter_that_fails_or_removes_everything_is_named(new_lab, code, message):
    lab = new_lab({"data.sources.text.filter": ["f.py:keep"]})
    (lab.folder / "f.py").write_text(f"def keep(record):\n    {code}\n")
    with pytest.raises(UserError, match=message):
        lab.run(PREPARATION)


def test_max_tokens_takes_the_beginning(new_lab):
    lab = new_lab()
    whole = documents(lab)
    lab.set({"data.sources.text.max_tokens": 5e2})
    assert "tokenize" not in {action.stage for action in lab.stale()}
    data = lab.run(PREPARATION).specs[0].data
    corpus, first = Corpus(data.sources["text"]), documents(lab)
    assert corpus.tokens == 500 and len(Samples(corpus, data.settings, "packing")) == 499 // 16
    assert (
        first == whole[: len(first)]
        and corpus.lengths(0, len(first) - 1).sum() < 500 <= corpus.lengths(0, len(first)).sum()
    )


def write_task(lab, questions):
    (folder := lab.folder / "tasks").mkdir()
    write_jsonl(
        folder / "rows.jsonl", [{"q": text, "choices": ["yes", "no"], "a": n % 2} for n, text in enumerate(questions)]
    )
    data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(lab.folder / "cache")}
    task = {"task": "quiz", "dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_target": "a"}
    task |= {"output_type": "multiple_choice", "doc_to_text": "Question: {{q}}", "doc_to_choice": "{{choices}}"}
    (folder / "quiz.yaml").write_text(yaml.safe_dump(task))
    lab.set({"evaluation.tasks": {"names": ["quiz"], "include_path": "tasks"}})


@pytest.mark.slow
def test_an_ablation_under_snakemake(new_lab, originals, capsys):
    pytest.importorskip("lm_eval")
    clean = {"data.dedup": "near", "data.decontaminate": True, "data.sources.text.filter": "f.py:keep"}
    lab = new_lab({"runs": {"raw": {}, "clean": clean}, "evaluation.rank_by": "quiz", "evaluation.samples": None})
    (lab.folder / "f.py").write_text("def keep(record):\n    return len(record['text']) > 20\n")
    pick = random.Random(0)
    questions = [" ".join(pick.sample(originals[-1].split(), 9 + number)) for number in range(12)]
    write_task(lab, questions)
    write_texts(lab, "held.jsonl", held := [" ".join(pick.sample(originals[-2].split(), 30)) for _ in range(8)])
    leaks = [f"{text} {question} and so on" for text, question in zip(originals[40:], questions[::3], strict=False)]
    write_texts(lab, "train.jsonl", [*originals[:40], "short", *originals[:7], *leaks, f"See: {held[0].upper()[:150]}"])
    lab.snakemake()

    counts = [list(row.values()) for row in lab.table("curation.csv", "clean")]
    assert counts == [["text", "filter", "53", "1"], ["text", "dedup", "52", "7"], ["text", "decontaminate", "45", "5"]]
    assert lab.samerun("inspect", "--removed", "clean") == 0
    shown = capsys.readouterr().out
    assert "train.jsonl:41: 'short'" in shown and "it overlaps task quiz: 4 of text" in shown

    scores = {
        run: {
            row["metric"]: float(row["value"]) for row in lab.table("evaluations.csv", run) if row["source"] == "quiz"
        }
        for run in ("raw", "clean")
    }
    right = [float(row["value"]) for row in lab.table("items.csv", "raw") if row["metric"] == "acc"]
    assert len(right) == 12 and sum(right) / 12 == pytest.approx(scores["raw"]["acc"])
    assert scores["raw"]["leaked_share"] == pytest.approx(4 / 12) and "leaked_share" not in scores["clean"]
    assert scores["raw"]["clean_acc"] == pytest.approx((sum(right) - sum(right[::3])) / 8)
    assert "quiz/acc" in (lab.results / "summary.csv").read_text().splitlines()[0]
    assert "highest quiz/acc" in (lab.results / "report.html").read_text()
    assert lab.samerun("diff", "raw", "clean", "--json") == 0
    paired = {(row["source"], row["metric"]): row for row in json.loads(capsys.readouterr().out)["paired"]}
    assert paired["quiz", "acc"]["difference"] == pytest.approx(scores["clean"]["acc"] - scores["raw"]["acc"])
    assert not lab.stale()
    (lab.folder / "f.py").write_text("def keep(record):\n    return True\n")
    assert [action.label for action in lab.stale() if action.stage == "survey"] == ["survey text for filter"]
