"""Sequences that are split over ranks."""

import pytest
import torch

from tests.engine import tiny
from tests.model import own_code
from tests.ranks import on_ranks
from training.errors import UserError
from training.trainer.preflight.model import describe_model

FOUR_HEADS = tiny.SIXTEENS | {"num_attention_heads": 4, "num_key_value_heads": 2}
CASES = {
    "shared keys": {"model": {"settings": FOUR_HEADS}},
    "one key head, isolated": {"isolate_documents": True},
    "odd length, recomputed": {"sequence_length": 11, "train": {"activation_checkpointing": True}},
    "position table": {
        "architecture": "gpt2",
        "model": {"settings": tiny.SETTINGS["gpt2"] | {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}},
    },
    "distill": {"objective": {"name": "distill", "teacher": "it"}},
    "dropout": {"architecture": "gpt2", "train": {"precision": "bf16-mixed"}},
}


def spec_of(folders, case, slices):
    # Three micro-batches leave half of four ranks idle in the second round.
    train = {"determinism": "exact", "global_batch_size": 6, "context_parallel": slices} | CASES[case].get("train", {})
    teacher = folders[1] if case == "distill" else None
    return tiny.make_spec(folders[0], teacher=teacher, **CASES[case] | {"train": train})


def run_cases(folders, slices):
    outcomes = {}
    for case in CASES:
        engine = tiny.start(spec_of(folders, case, slices))
        first, gradients = tiny.step_with_gradients(engine, 1)
        losses = [first.loss, *(tiny.take_step(engine, step).loss for step in (2, 3))]
        outcomes[case] = losses, gradients, tiny.digest(engine.weights() | engine.optimizer_state())
    return outcomes | {"memory": activation_bytes(folders[0], slices)}


def activation_bytes(tokenizer, slices):
    """What autograd keeps for the backward pass of a rank's one share of a sequence of 8,192 tokens."""
    rows = torch.distributed.get_world_size() // slices
    train = {"global_batch_size": rows, "micro_batch_size": 1, "context_parallel": slices}
    engine = tiny.start(tiny.make_spec(tokenizer, model={"settings": FOUR_HEADS}, train=train, sequence_length=8192))
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        tiny.take_step(engine, 1)
    return sum(kept.values())


@pytest.fixture(scope="module")
def outcomes(tokenizer, tmp_path_factory):
    folders = tokenizer, tiny.write_pretrained(tmp_path_factory.mktemp("teacher"), "qwen2")
    return {ranks: on_ranks(ranks, run_cases, folders, min(ranks, 2))[0] for ranks in (1, 2, 4)}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_split_run_follows_the_unsplit_one_and_has_the_same_bits_on_two_and_four_ranks(outcomes, case):
    (losses, gradients, _), on_two, on_four = (outcomes[ranks][case] for ranks in (1, 2, 4))
    assert (on_two[0], on_two[2]) == (on_four[0], on_four[2])
    if case != "dropout":  # a slice draws its own
        assert on_two[0] == pytest.approx(losses, abs=1e-5)
        torch.testing.assert_close(on_two[1], gradients, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_a_rank_keeps_half_the_activations(outcomes):
    assert 0.45 < outcomes[2]["memory"] / outcomes[1]["memory"] <= 0.6


MAMBA = {"hidden_size": 8, "num_hidden_layers": 1}
DYNAMIC = tiny.GROUPED | {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "mamba", "model": {"settings": MAMBA}}, "mamba .* more than plain attention"),
        ({"architecture": "mistral"}, "mistral .* sliding window"),
        ({"architecture": "gemma2"}, "gemma2 .* more than plain attention"),
        ({"architecture": f"{own_code.__file__}:Net"}, "own_code.py:Net .* your own class"),
        ({"model": {"settings": tiny.GROUPED | {"num_attention_heads": 3}}}, "llama .* 3 attention heads"),
        ({"model": {"settings": DYNAMIC}}, "llama .* rotary"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused_by_name(tokenizer, changes, message):
    with pytest.raises(UserError, match=f"train.context_parallel: {message}"):
        describe_model(tiny.make_spec(tokenizer, train={"context_parallel": 2}, **changes))
