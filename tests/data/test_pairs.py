"""Preference pairs, from a file to the gradient of DPO, against TRL's DPOTrainer."""

import math

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.data.support import NumberedBatches, build, prose, write_jsonl
from tests.engine import tiny
from tests.ranks import on_ranks
from training.data.batches.references import References
from training.errors import UserError
from training.evaluation.scores.sets import evaluation_sets

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
FIELDS = {"prompt": "{prompt}", "chosen": "{chosen}", "rejected": "{rejected}"}
TEXTS = list(zip(*(prose(4, seed, longest=6) for seed in (1, 2, 3)), strict=True))


def turn(role, content):
    return [{"role": role, "content": content}]


RECORDS = {
    "text": [{"prompt": prompt, "chosen": f" {good}", "rejected": f" {bad}"} for prompt, good, bad in TEXTS],
    "messages": [
        {
            "prompt": turn("user", "hi") + turn("assistant", "the cat") + turn("user", prompt),
            "chosen": turn("assistant", good),
            "rejected": turn("assistant", bad),
        }
        for prompt, good, bad in TEXTS
    ],
}


def pairs_in(folder, tokenizer, records, fields=FIELDS, **settings):
    source = {"path": write_jsonl(folder / "pairs.jsonl", records), "chat_template": TEMPLATE, **fields}
    return build(folder, tokenizer, sources={"pairs": source}, sequence_length=100, **settings)


def first_steps(start, moved, data, folder):
    """One step from the starting model itself, and one from a model that has moved away from it."""
    outcomes = {}
    for kind, spec in data.items():
        batches, references = NumberedBatches(spec), References(folder / f"{kind}-references")
        engines = [tiny.start(each) for each in (start, moved)]
        for pair in (batches.micro_batch(0, row, 1) for row in range(4)):
            references.add(pair, engines[0].row_log_probs(pair))
        whole = references.attach(batches.micro_batch(0, 0, 4))
        outcomes[kind] = [tiny.step_with_gradients(engine, 1, batch=whole) for engine in engines]
    return outcomes


@pytest.mark.slow
def test_dpo_begins_at_ln_2_and_agrees_with_trl(tmp_path, tokenizer):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    folders = [
        tiny.write_pretrained(tmp_path / str(spread), "llama", vocab_size=320, initializer_range=spread)
        for spread in (0.02, 0.05)
    ]
    options = {"objective": {"name": "dpo", "beta": 0.2}, "has_pairs": True, "sequence_length": 100}
    specs = [
        tiny.make_spec(str(tokenizer), pretrained=each, train={"global_batch_size": 4}, **options) for each in folders
    ]
    data = {kind: pairs_in(tmp_path, tokenizer, records) for kind, records in RECORDS.items()}
    words = AutoTokenizer.from_pretrained(tokenizer, chat_template=TEMPLATE)
    words.pad_token = words.eos_token
    for kind, ((first, _), (result, gradients)) in on_ranks(1, first_steps, *specs, data, tmp_path)[0].items():
        assert first.loss == pytest.approx(math.log(2), abs=1e-5)
        reference, model = map(AutoModelForCausalLM.from_pretrained, folders)
        settings = trl.DPOConfig(tmp_path / "trl", beta=0.2, use_cpu=True, bf16=False, report_to=[])
        trainer = trl.DPOTrainer(
            model, reference, settings, train_dataset=datasets.Dataset.from_list(RECORDS[kind]), processing_class=words
        )
        loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator(list(trainer.train_dataset)))
        loss.backward()
        assert abs(loss.item() - math.log(2)) > 0.01 and result.loss == pytest.approx(loss.item(), rel=1e-4)
        assert result.parts["accuracy"] == trainer._metrics["train"]["rewards/accuracies"][0]
        expected = {name: parameter.grad for name, parameter in model.named_parameters()}
        torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=1e-5)


def test_a_prompt_may_stand_apart_within_each_answer_or_both(tmp_path, tokenizer):
    def batch_of(records, fields):
        batch = evaluation_sets(
            pairs_in(tmp_path, tokenizer, records, fields, test=["pairs"], mixture=["pairs"]), "test", None
        )
        return np.stack([(rows := batch["pairs"].micro_batch(0, 4)).input_ids, rows.targets])

    apart = RECORDS["messages"]
    within = [each | {key: each["prompt"] + each[key] for key in ("chosen", "rejected")} for each in apart]
    as_text = [each | {"prompt": each["prompt"][-1]["content"]} for each in within]
    expected = batch_of(apart, FIELDS)
    for records, fields in [(within, FIELDS), (within, FIELDS | {"prompt": None}), (as_text, FIELDS)]:
        assert np.array_equal(batch_of(records, fields), expected)


def test_a_holdout_and_skipped_records_keep_both_answers_of_a_pair_together(tmp_path, tokenizer, reference):
    records = [{"prompt": f"{n}:", "chosen": f" good {n}", "rejected": f" bad {n}" * (n != 7)} for n in range(41)]
    spec = pairs_in(tmp_path, tokenizer, records, holdout=0.3, batch_size=1)
    training, held = NumberedBatches(spec), evaluation_sets(spec, "validation", None)["pairs"]
    pairs = [training.micro_batch(n, 0, 1) for n in range(training.batches_per_epoch)]
    pairs += [held.micro_batch(n, 1) for n in range(len(held))]
    answers = [[reference.decode(row[row >= 0][:-1]) for row in pair.targets] for pair in pairs]
    assert len(held) > 4 and sorted(answers) == sorted([f" good {n}", f" bad {n}"] for n in range(41) if n != 7)
    with pytest.raises(UserError, match=r"pairs\.jsonl:1: `chosen` and `rejected` must both be text"):
        pairs_in(tmp_path, tokenizer, [{"prompt": "a", "chosen": turn("assistant", "b"), "rejected": "c"}])
