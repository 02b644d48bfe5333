"""The adapters to apex and flash-attn, driven through stand-ins, against the torch paths."""

import sys
from types import SimpleNamespace

import pytest
import torch

from tests.engine import stand_ins, tiny
from tests.ranks import on_ranks
from training.engine.optim.apex import ApexAdamW

FLASH_CASES = [("llama", False), ("llama", True), ("mistral", True), ("gemma2", False)]


def with_and_without_flash(specs):
    stand_ins.install()
    choices = ({}, {"attention": "flash"})
    outcomes = [[tiny.step_with_gradients(tiny.start(spec, **choice), 1) for choice in choices] for spec in specs]
    return outcomes, stand_ins.calls, stand_ins.deterministic_flags


def test_flash_attention(tokenizer, tmp_path):
    specs = [
        tiny.make_spec(tokenizer, pretrained=tiny.write_pretrained(tmp_path / name, name), isolate_documents=isolated)
        for name, isolated in FLASH_CASES
    ]
    outcomes, calls, deterministic_flags = on_ranks(1, with_and_without_flash, specs)[0]
    assert calls.keys() == {"attention", "varlen"}
    assert deterministic_flags == {True}
    for (expected, expected_gradients), (result, gradients) in outcomes:
        assert result.loss == pytest.approx(expected.loss, rel=1e-6)
        torch.testing.assert_close(gradients, expected_gradients, rtol=1e-4, atol=5e-7)


def in_16_bits(specs):
    stand_ins.install(allow_fp32=False)
    choices = ({}, {"attention": "flash"})
    losses = [[tiny.take_step(tiny.start(spec, **choice), 1).loss for choice in choices] for spec in specs]
    return losses, stand_ins.calls, stand_ins.deterministic_flags


def test_flash_attention_gets_16_bits_and_its_fast_backward(tokenizer):
    cases = [("llama", "bf16-mixed", False), ("gemma2", "bf16-true", True), ("phi", "fp16-mixed", True)]
    specs = [
        tiny.make_spec(tokenizer, name, train={"precision": precision, "determinism": "fast"}, isolate_documents=apart)
        for name, precision, apart in cases
    ]
    losses, calls, deterministic_flags = on_ranks(1, in_16_bits, specs)[0]
    assert calls.keys() == {"attention", "varlen"}
    assert deterministic_flags == {False}
    for expected, loss in losses:
        assert loss == pytest.approx(expected, rel=1e-3)


def through_each_kernel(specs):
    stand_ins.install(allow_fp32=False)
    backends = ("eager", "flash3", "cudnn")
    return [[tiny.step_with_gradients(tiny.start(spec, attention=name), 1) for name in backends] for spec in specs]


def test_flash_attn_3_and_the_cudnn_path_agree_with_eager_attention(tokenizer):
    model, train = {"settings": tiny.SIXTEENS}, {"precision": "bf16-mixed"}
    specs = [tiny.make_spec(tokenizer, model=model, train=train, isolate_documents=apart) for apart in (False, True)]
    for (expected, expected_gradients), *others in on_ranks(1, through_each_kernel, specs)[0]:
        for result, gradients in others:
            assert result.loss == pytest.approx(expected.loss, rel=1e-3)
            assert all((gradients[name] - g).norm() < 0.03 * g.norm() for name, g in expected_gradients.items())


def train_with_changing_backends(spec, folder):
    stand_ins.install()
    outcomes = []
    for backends in (["torch"] * 4, ["apex", "torch", "apex", "apex"]):
        for step, backend in enumerate(backends):
            place = folder / backends[0]
            engine = (
                tiny.resume(spec, place / str(step), optimizer=backend) if step else tiny.start(spec, optimizer=backend)
            )
            tiny.take_step(engine, step, lr=tiny.LR / (step + 1))
            tiny.save(engine, place / str(step + 1))
        outcomes.append(tiny.whole(engine.weights() | engine.optimizer_state()))
    empty_shards = sum(weight.to_local().numel() == 0 for weight in engine.weights().values())
    return outcomes, empty_shards, stand_ins.calls["apex"]


def test_a_checkpoint_moves_between_apex_and_torch(tokenizer, tmp_path):
    # With one expert, three tensors per block have a single row, which leaves the second rank empty shards.
    settings = tiny.SETTINGS["mixtral"] | {"num_local_experts": 1, "num_experts_per_tok": 1}
    spec = tiny.make_spec(tokenizer, "mixtral", model={"settings": settings}, optimizer={"eps": 1e-4})
    (expected, state), empty_shards, calls = on_ranks(2, train_with_changing_backends, spec, tmp_path)[1]
    assert (empty_shards, calls) == (6, 3)
    torch.testing.assert_close(state, expected, rtol=1e-4, atol=1e-6)


def test_apex_follows_adamw_for_a_weight_that_missed_steps(monkeypatch):
    monkeypatch.setitem(sys.modules, "apex.optimizers", SimpleNamespace(FusedAdam=stand_ins.StandInFusedAdam))
    outcomes = []
    for kind in (torch.optim.AdamW, ApexAdamW):
        torch.manual_seed(0)
        late, steady, undecayed, empty = weights = [torch.randn(size) for size in (5, 5, 5, 0)]
        groups = [{"params": [late, steady], "weight_decay": 0.1}, {"params": [undecayed, empty], "weight_decay": 0.0}]
        optimizer = kind(groups, lr=0.1, betas=(0.9, 0.95), eps=1e-8)
        for step in range(5):
            for weight in weights:
                weight.grad = None if weight is late and step < 3 else torch.randn_like(weight)
            optimizer.step()
        outcomes.append([weights, [optimizer.state[weight] for weight in weights]])
    torch.testing.assert_close(*outcomes)


BOTH_VERSIONS = [stand_ins.stand_in_attention, stand_ins.stand_in_attention3]


@pytest.mark.parametrize("attention", BOTH_VERSIONS)
@pytest.mark.parametrize(
    ("queries", "options", "seen"),
    [
        (4, {}, "1111 1111 1111 1111"),
        (4, {"causal": True}, "1000 1100 1110 1111"),
        (4, {"window_size": (1, 0)}, "1000 1100 0110 0011"),
        (4, {"window_size": (0, 1)}, "1100 0110 0011 0001"),
        (4, {"window_size": (-1, 1)}, "1100 1110 1111 1111"),
        (4, {"window_size": (1, -1)}, "1111 1111 0111 0011"),
        (4, {"window_size": (1, 2), "causal": True}, "1000 1100 0110 0011"),
        (2, {"causal": True}, "1110 1111"),
    ],
)
def test_the_keys_that_a_stand_in_shows_each_query(attention, queries, options, seen):
    values = torch.eye(4, 8, dtype=torch.bfloat16)[None, :, None]  # so the output holds each key's weight
    weights = attention(torch.zeros_like(values)[:, :queries], values, values, **options)[0, :, 0, :4]
    assert " ".join("".join(str(int(weight > 0)) for weight in row) for row in weights) == seen


@pytest.mark.parametrize(
    ("version", "widths", "options", "problem"),
    [
        (2, (264, 264), {}, "up to 256"),
        (2, (192, 128), {}, "as wide as"),
        (2, (8, 8), {"softcap": 30.0, "dropout_p": 0.1}, "soft cap"),
        (3, (264, 264), {}, "up to 256"),
        (3, (12, 12), {}, "multiples of 8"),
        (3, (128, 64), {}, "pair of widths"),
        (3, (256, 256), {"deterministic": True}, "deterministic backward"),
        (3, (8, 8), {"dropout_p": 0.0}, "dropout_p"),
    ],
)
def test_a_stand_in_refuses_what_the_kernel_refuses(version, widths, options, problem):
    query, value = (torch.zeros(1, 3, 2, width, dtype=torch.bfloat16) for width in widths)
    with pytest.raises((AssertionError, TypeError), match=problem):
        BOTH_VERSIONS[version - 2](query, query, value, **options)


@pytest.mark.parametrize("attention", BOTH_VERSIONS)
def test_a_stand_in_refuses_fp32(attention):
    with pytest.raises(AssertionError, match="fp16 and bf16 only"):
        attention(*torch.zeros(3, 1, 3, 2, 8))


@pytest.mark.parametrize("varlen", [stand_ins.stand_in_varlen_attention, stand_ins.stand_in_varlen_attention3])
def test_a_stand_in_keeps_documents_apart(varlen):
    torch.manual_seed(0)
    tokens, bounds = torch.randn(3, 7, 2, 8).half(), torch.tensor([0, 2, 7], dtype=torch.int32)
    mask = torch.block_diag(torch.ones(2, 2), torch.ones(5, 5)).tril().bool()
    expected = torch.nn.functional.scaled_dot_product_attention(*tokens.float().transpose(1, 2), mask, scale=0.2)
    result = varlen(*tokens, bounds, bounds, 5, 5, softmax_scale=0.2, causal=True)
    torch.testing.assert_close(result, expected.transpose(0, 1).half())
