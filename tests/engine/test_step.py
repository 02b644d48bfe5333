"""The corners of a step: overflow, divergence, idle ranks, randomness, communication and compilation."""

import math
import traceback
from collections import Counter
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from tests.engine import tiny
from tests.ranks import on_ranks
from training.engine.optim.sharded import local
from training.errors import UserError


def overflow_then_resume(tokenizer, folder):
    spec = tiny.make_spec(tokenizer, train={"precision": "fp16-mixed"})
    engine, batch = tiny.start(spec), tiny.global_batch(0)
    before = tiny.digest(engine.weights())
    # Claiming that there is one token makes the scaled gradients too large for fp16.
    skipped = engine.step(0, [tiny.rows_of(batch, *part) for part in engine.micro_batches()], 1, tiny.LR)
    assert (skipped.finite, skipped.grad_norm, tiny.digest(engine.weights())) == (True, math.inf, before)
    result, gradients = tiny.step_with_gradients(engine, 1)
    expected, expected_gradients = tiny.step_with_gradients(tiny.start(tiny.make_spec(tokenizer)), 1)
    assert result.grad_norm == pytest.approx(expected.grad_norm, rel=2e-3)
    torch.testing.assert_close(gradients, expected_gradients, rtol=0, atol=1e-3)
    tiny.save(engine, folder)
    state = tiny.resume(spec, folder).optimizer_state()
    assert (state["loss_scaler/scale"], state["loss_scaler/good_steps"], state["model.norm.weight/step"]) == (
        2**15,
        1,
        1,
    )


def test_fp16_skips_an_overflow_and_its_scaler_survives_a_resume(tokenizer, tmp_path):
    on_ranks(2, overflow_then_resume, tokenizer, tmp_path)


def diverge(tokenizer):
    for determinism in ("exact", "fast"):
        engine = tiny.start(tiny.make_spec(tokenizer, train={"determinism": determinism}))
        norm, before = engine.module.model.norm.weight, tiny.digest(engine.weights())

        def spoil_one_gradient(norm=norm):
            local(norm.grad)[: dist.get_rank()] = math.nan

        result = tiny.take_step(engine, 0, before_update=spoil_one_gradient)
        assert math.isfinite(result.loss) and not result.finite and tiny.digest(engine.weights()) == before
        local(norm)[0] = math.inf
        result = tiny.take_step(engine, 1)
        assert not math.isfinite(result.loss) and not result.finite


def test_all_ranks_see_a_divergence_and_keep_their_weights(tokenizer):
    on_ranks(2, diverge, tokenizer)


def split_batches(tokenizer):
    with pytest.raises(UserError, match="1 micro-batches for 2 ranks"):
        tiny.start(tiny.make_spec(tokenizer, train={"micro_batch_size": 8}))
    engine = tiny.start(tiny.make_spec(tokenizer, train={"global_batch_size": 6}))
    batch = tiny.global_batch(0)
    batch.targets[:] = -100
    rows = []
    result = tiny.take_step(engine, 0, batch, before_update=lambda: rows.extend(engine.norms()))
    assert (result.loss, result.grad_norm, result.finite) == (0, 0, True)
    assert [row["l1"] for row in rows if row["tensor"] == "gradient"] == [0] * len(engine.weights())
    return engine.micro_batches()


def test_uneven_rounds_and_a_batch_without_targets(tokenizer):
    assert on_ranks(2, split_batches, tokenizer) == [[(0, 2), (4, 2)], [(2, 2)]]


def losses_under_dropout(tokenizer):
    engine, batch = tiny.start(tiny.make_spec(tokenizer, "gpt2")), tiny.global_batch(0)
    other = tiny.start(tiny.make_spec(tokenizer, "gpt2", seed=8))
    assert tiny.digest(engine.weights()) != tiny.digest(other.weights())
    assert engine.sums(batch)["loss"] == engine.sums(batch)["loss"]
    return [tiny.take_step(engine, step, batch, lr=0.0).loss for step in (1, 2, 1)]


def test_dropout_is_a_function_of_the_step(tokenizer):
    first, second, first_again = on_ranks(1, losses_under_dropout, tokenizer)[0]
    assert first == first_again != second


def count_work(tokenizer, choices):
    counts = []
    for train in choices:
        engine = tiny.start(tiny.make_spec(tokenizer, train=train))
        with torch.profiler.profile() as profile:
            tiny.take_step(engine, 0)
        counts.append(Counter(event.name.split(" ")[0] for event in profile.events()))
    return counts


@pytest.mark.slow
def test_accumulation_gathers_and_reduces_no_more_than_it_must(tokenizer):
    # Two rounds, and three units: two blocks and the root.
    choices = [{"sharding": sharding} for sharding in ("full", "grad_op", "none")]
    counts = on_ranks(2, count_work, tokenizer, [*choices, *(each | {"determinism": "fast"} for each in choices)])[0]
    assert [count["FSDP::all_gather"] for count in counts] == [1 + 2 * 3, 3, 0] * 2
    assert [count["gloo:all_to_all"] for count in counts[:3]] == [6, 6, 3]
    assert [count["FSDP::post_backward_reduce"] for count in counts[3:]] == [6, 6, 3]


@pytest.mark.slow
def test_activation_checkpointing_recomputes_and_selective_keeps_the_products(tokenizer):
    choices = [{"activation_checkpointing": choice} for choice in (False, "selective", True)]
    plain, selective, full = on_ranks(1, count_work, tokenizer, choices)[0]
    assert plain["aten::silu"] < min(selective["aten::silu"], full["aten::silu"])
    assert plain["aten::mm"] < full["aten::mm"]


def compiled_and_plain(tokenizer, checkpointing):
    outcomes = []
    for compiled in (True, False):
        train = {"compile": compiled, "activation_checkpointing": checkpointing}
        engine = tiny.start(tiny.make_spec(tokenizer, train=train, sequence_length=16))
        outcomes.append(tiny.step_with_gradients(engine, 1, batch=tiny.global_batch(1, length=11)))
    return outcomes, torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [True, "selective"])
def test_compiled_blocks_agree_with_plain_ones(tokenizer, checkpointing):
    outcomes, graphs = on_ranks(2, compiled_and_plain, tokenizer, checkpointing)[0]
    (result, gradients), (expected, expected_gradients) = outcomes
    assert graphs == 1  # all blocks share it
    assert result.loss == pytest.approx(expected.loss, rel=1e-6)
    torch.testing.assert_close(gradients, expected_gradients, rtol=1e-4, atol=5e-7)


class ValueReads(TorchDispatchMode):
    """Notes who asks for a tensor's values. On a GPU, each of these would be a wait."""

    def __init__(self):
        super().__init__()
        self.files = set()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        if operation is torch.ops.aten.index.Tensor:
            needs_values = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        if needs_values:
            callers = [Path(frame.filename) for frame in traceback.extract_stack()[:-1]]
            self.files.add(next(file.name for file in reversed(callers) if "torch" not in file.parts))
        return operation(*arguments, **keywords or {})


def value_reads(tokenizer, cases):
    found = {}
    for architecture, isolated in cases:
        engine = tiny.start(tiny.make_spec(tokenizer, architecture, isolate_documents=isolated))
        batch = tiny.global_batch(0, isolated=isolated)
        with ValueReads() as reads:
            engine.dry_passes(0, [tiny.rows_of(batch, *part) for part in engine.micro_batches()])
        found[architecture, isolated] = reads.files
    return found


@pytest.mark.slow
def test_forward_and_backward_passes_read_no_values(tokenizer):
    dense = [name for name in tiny.SETTINGS if name != "mixtral"]  # routing is the model's own affair
    cases = list(product(dense, [False, True]))
    for (architecture, isolated), files in on_ranks(2, value_reads, tokenizer, cases)[0].items():
        # Only a CPU checks the loss for underflow. A sliding window or a soft cap under SDPA needs transformers' mask.
        expected = {"fused_loss.py"} | ({"masking_utils.py"} if architecture in ("mistral", "gemma2") else set())
        assert files == expected, (architecture, isolated)
