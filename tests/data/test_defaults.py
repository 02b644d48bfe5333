"""With nothing set, a source is trained on as it is meant."""

import numpy as np
import pytest

from tests.data.support import NumberedBatches, build, documents, expected_ids, prose, tokenized, write_jsonl
from training.data.batches.corpus import Corpus
from training.data.batches.samples import NO_LOSS
from training.errors import UserError
from training.trainer.preflight.data import DataCheck

CHAT = {"path": "chat.jsonl", "messages": "messages"}


def chat(question, answer="yes", **more):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]} | more


def test_examples_stay_whole_and_apart_while_text_beside_them_is_packed(tmp_path, tokenizer):
    write_jsonl(tmp_path / "chat.jsonl", [chat(text) for text in prose(40, longest=5)])
    text = {"path": write_jsonl(tmp_path / "text.jsonl", prose(9, longest=200))}
    spec = build(tmp_path, tokenizer, sources={"chat": CHAT, "text": text}, sequence_length=96, batch_size=1)
    batches, whole = NumberedBatches(spec), documents(Corpus(spec.sources["chat"]))
    assert len(batches.samples["text"]) == (Corpus(spec.sources["text"]).tokens - 1) // 96
    found = []
    for number in range(batches.batches_per_epoch):
        row = batches.micro_batch(number, 0, 1)
        if (row.targets == NO_LOSS).any():
            ids = np.append(row.input_ids[0], row.targets[0, -1])
            found += [part.tolist() for part in np.split(ids, np.flatnonzero(row.position_ids[0] == 0)[1:])]
    assert sorted(found) == sorted(whole)


@pytest.mark.parametrize("batching", ["auto", "padding"])
def test_an_example_that_is_too_long_is_left_out_and_too_many_are_refused(tmp_path, tokenizer, batching):
    def checked(long):
        write_jsonl(tmp_path / "chat.jsonl", [chat("a " * (90 + n) if n < long else f"q{n}") for n in range(40)])
        spec = build(tmp_path, tokenizer, sources={"chat": CHAT}, sequence_length=64, batching=batching)
        return spec, sorted(map(len, documents(Corpus(spec.sources["chat"]))))

    spec, lengths = checked(long=2)
    [row] = DataCheck(spec, None).report(320, 8)["sources"]
    assert (row["documents"], row["too_long"], row["tokens"]) == (38, 2, sum(lengths[:38]))
    spec, lengths = checked(long=5)
    with pytest.raises(
        UserError, match=f"5 of the 40 examples .* {lengths[-3] - 1} would do, and {lengths[-1] - 1} takes"
    ):
        DataCheck(spec, None)


def test_a_corpus_without_some_documents_is_the_corpus_of_the_others(tmp_path, tokenizer):
    source = {"path": write_jsonl(tmp_path / "a.jsonl", prose(30))}
    corpus = Corpus(build(tmp_path, tokenizer, sources={"a": source}, piece_bytes=900, holdout=0.3).sources["a"], 0.3)
    for seed in range(20):
        left_out = np.flatnonzero(np.random.default_rng(seed).random(corpus.documents) < 0.4)
        rest, kept = corpus.without(left_out), [each for n, each in enumerate(documents(corpus)) if n not in left_out]
        assert documents(rest) == kept and rest.lengths(1, rest.documents).tolist() == list(map(len, kept[1:]))
        stream = [shard.file.tokens.read(start, stop) for shard, start, stop in rest.spans(seed, rest.tokens)]
        assert np.concatenate(stream).tolist() == np.concatenate(kept)[seed:].tolist()


def test_a_field_system_is_the_first_message(tmp_path, tokenizer):
    write_jsonl(tmp_path / "chat.jsonl", [chat("why?", system="Be brief.")])
    write_jsonl(
        tmp_path / "plain.jsonl",
        [{"messages": [{"role": "system", "content": "Be brief."}, *chat("why?")["messages"]]}],
    )
    assert tokenized(tmp_path, tokenizer, **CHAT) == tokenized(tmp_path, tokenizer, **CHAT | {"path": "plain.jsonl"})


@pytest.mark.parametrize("question", ["", " \n", None])
def test_an_empty_question_is_refused_by_its_line(tmp_path, tokenizer, question):
    write_jsonl(tmp_path / "chat.jsonl", [chat("why?"), chat(question)])
    with pytest.raises(UserError, match=r"chat.jsonl:2: message 1 is the user's and is empty"):
        tokenized(tmp_path, tokenizer, **CHAT)


@pytest.mark.parametrize("document", ["file", "paragraph", "line"])
def test_an_end_of_text_between_stories_parts_them(tmp_path, tokenizer, reference, document):
    (tmp_path / "a.txt").write_text(text := "One.\n<|endoftext|>\nTwo.<|endoftext|>Three.\n<|endoftext|>\n")
    assert tokenized(tmp_path, tokenizer, path="a.txt", document=document) == expected_ids(
        reference, ["One.", "Two.", "Three."]
    )
    assert tokenized(tmp_path, tokenizer, path="a.txt", separator=False) == expected_ids(reference, [text.strip()])


@pytest.mark.parametrize(
    "above",
    ["Our stories\n", "\ufeffOur stories;;\r\n;;\r\n", '"Stories, told twice"\nMay 2025\n\n', "sep=;\nStories\n"],
)
def test_a_title_above_a_header_is_passed_over(tmp_path, tokenizer, reference, above):
    (tmp_path / "a.csv").write_text(f"{above}id;Text;year\n1;One.;1990\n2;Two.;1991\n")
    assert tokenized(tmp_path, tokenizer, path="a.csv") == expected_ids(reference, ["One.", "Two."])


def test_rows_above_a_cell_that_looks_like_a_header_are_not_dropped(tmp_path, tokenizer):
    (tmp_path / "a.csv").write_text("1,One.\n2,text\n3,Three.\n")
    with pytest.raises(UserError, match=r"a.csv:1: the header .* lacks"):
        tokenized(tmp_path, tokenizer, path="a.csv")
