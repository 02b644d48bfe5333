"""Sampling from a model that is sharded as on GPUs."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist

from tests.engine import tiny
from tests.ranks import on_ranks
from training.engine.grpo.feed import Row, stack
from training.engine.grpo.needs import sampling_bytes
from training.engine.grpo.sampler import sample
from training.engine.sharding import BroadcastAllGather
from training.errors import UserError
from training.trainer.preflight.model import describe_model

OBJECTIVE = {"name": "grpo", "rewards": [{"function": "regex", "pattern": "."}], "group_size": 4, "max_new_tokens": 5}
DEEP = {"settings": tiny.GROUPED | {"num_hidden_layers": 4}}
CASES = {
    "bf16": {"model": DEEP, "train": {"precision": "bf16-mixed", "activation_checkpointing": True}},
    "lora": {"model": DEEP, "peft": {"dropout": 0.5}},
    "gpt2": {"architecture": "gpt2"},
    "mixtral": {"architecture": "mixtral"},
}


def two_steps(tokenizer):
    """Only the last rank samples."""
    outcomes, last = {}, dist.get_world_size() - 1
    for case, settings in CASES.items():
        engine, results = tiny.start(tiny.make_spec(tokenizer, objective=OBJECTIVE, **settings)), []
        prompts, draws = [[5, 9, 3], [8]], np.random.default_rng(0).random((2, 4, 5))
        for step in (1, 2):
            with mock.patch.object(
                BroadcastAllGather, "__call__", autospec=True, side_effect=BroadcastAllGather.__call__
            ) as gathers:
                work = lambda model, p=prompts, d=draws: dist.get_rank() == last and sample(model, p, d, 1, range(20))  # noqa: E731
                box = [engine.run_with_whole_weights(work)]
            assert gathers.call_count == len(engine.units) * bool(last)
            dist.broadcast_object_list(box, last)
            rows = [
                Row(ids, each, n - 1.5) for ids, own in zip(prompts, box[0], strict=True) for n, each in enumerate(own)
            ]
            results.append(engine.step(step, [stack(rows[a : a + n]) for a, n in engine.micro_batches()], 30, 0.01))
        outcomes[case] = results, tiny.digest(engine.weights())
    return outcomes


@pytest.mark.slow
def test_weights_are_gathered_once_and_ranks_change_no_bit(tokenizer):
    [expected] = on_ranks(1, two_steps, tokenizer)
    assert on_ranks(3, two_steps, tokenizer) == [expected] * 3
    for case, (results, _) in expected.items():
        assert all(each.parts["largest_logprob_gap"] < (0.05 if case == "bf16" else 1e-4) for each in results)
        assert all(each.grad_norm > 0 for each in results)


def test_the_plan_counts_the_sampling(tokenizer):
    plain, sampled, held = (
        describe_model(tiny.make_spec(tokenizer, objective=each))["flops_per_token"]
        for each in ({}, OBJECTIVE, OBJECTIVE | {"beta": 0.1})
    )
    assert (sampled, held) == (plain * 4 // 3, plain * 5 // 3)
    train = {"global_batch_size": 64}
    few, many = (
        sampling_bytes(
            tiny.make_spec(tokenizer, objective=OBJECTIVE | {"sampling_batch_size": size}, train=train), "fp32"
        )
        for size in (4, 64)
    )
    assert many - few > 60 * tiny.LENGTH * 2 * 2 * 12 * 4  # keys and values of two blocks with one head of 12, in fp32


def test_a_model_without_attention_is_refused(tokenizer):
    mamba = {"architecture": "mamba", "settings": {"hidden_size": 16, "num_hidden_layers": 1}}
    spec = tiny.make_spec(tokenizer, objective=OBJECTIVE, model=mamba)
    for use in (describe_model, partial(sampling_bytes, precision="fp32")):
        with pytest.raises(UserError, match="key-value cache, which mamba lacks"):
            use(spec)
