"""The adapters to apex and flash-attn, driven through stand-ins, against the torch paths."""

import pytest
import torch

from tests.engine import stand_ins, tiny
from tests.ranks import on_ranks

FLASH_CASES = [("llama", False), ("llama", True), ("mistral", True), ("gemma2", False)]


def with_and_without_flash(specs):
    stand_ins.install()
    choices = ({}, {"attention": "flash", "loss": "flash"})
    outcomes = [[tiny.step_with_gradients(tiny.start(spec, **choice), 1) for choice in choices] for spec in specs]
    return outcomes, stand_ins.calls


def test_flash_attention_and_loss(tokenizer, tmp_path):
    specs = [
        tiny.make_spec(tokenizer, pretrained=tiny.write_pretrained(tmp_path / name, name), isolate_documents=isolated)
        for name, isolated in FLASH_CASES
    ]
    outcomes, calls = on_ranks(1, with_and_without_flash, specs)[0]
    assert calls.keys() == {"attention", "varlen", "cross_entropy"}
    for (expected, expected_gradients), (result, gradients) in outcomes:
        assert result.loss == pytest.approx(expected.loss, rel=1e-6)
        torch.testing.assert_close(gradients, expected_gradients, rtol=1e-4, atol=5e-7)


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
