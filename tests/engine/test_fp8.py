"""`train.fp8` through torchao's emulation, under FSDP2. Its bits across ranks and resumes are in test_exact.py."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.engine import tiny
from tests.ranks import on_ranks
from training.errors import UserError
from training.evaluation.export.folder import export_model
from training.trainer.preflight.model import describe_model


def spec_of(tokenizer, **train):
    # 2 rows of 13 tokens: no multiple of 16, so they are padded.
    train = {"precision": "bf16-mixed", "fp8": True} | train
    return tiny.make_spec(tokenizer, model={"settings": tiny.SIXTEENS}, train=train, sequence_length=13)


def train(spec, steps=8):
    engine, batch = tiny.start(spec), tiny.global_batch(0, length=13)
    losses = [tiny.take_step(engine, step, batch).loss for step in range(steps)]
    return losses, engine.sums(batch)["loss"], tiny.whole(engine.weights())


def with_and_without(tokenizer):
    return train(spec_of(tokenizer)), train(spec_of(tokenizer, fp8=False))


@pytest.mark.slow
def test_it_follows_bf16_and_exports_a_plain_model(tokenizer, tmp_path):
    (losses, evaluated, weights), (expected, _, plain_weights) = on_ranks(2, with_and_without, tokenizer)[0]
    assert losses != expected and losses == pytest.approx(expected, abs=0.01)
    assert losses[-1] < losses[0] - 0.3
    assert weights.keys() == plain_weights.keys()
    export_model(spec_of(tokenizer), weights, tmp_path / "model", merge_adapter=False)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.bfloat16)
    assert tiny.plain_loss_sum(exported, tiny.global_batch(0, length=13)).item() == pytest.approx(evaluated, rel=2e-3)


def compiled_and_not(tokenizer):
    return [train(spec_of(tokenizer, compile=compiled), steps=2)[0] for compiled in (True, False)]


@pytest.mark.slow
def test_it_compiles(tokenizer):
    compiled, expected = on_ranks(1, compiled_and_not, tokenizer)[0]
    assert compiled == pytest.approx(expected, abs=0.01)


def test_a_model_without_a_suitable_layer_is_refused(tokenizer):
    with pytest.raises(UserError, match="nothing would run in fp8"):
        describe_model(tiny.make_spec(tokenizer, train={"fp8": True}))
