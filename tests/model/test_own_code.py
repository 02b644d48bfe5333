"""A user's model and optimizer train, resume and export like the built-in ones."""

import json

import pytest
import torch
from safetensors.torch import load_model as load_safetensors

from tests.engine import tiny
from tests.model import own_code
from tests.ranks import on_ranks
from training.evaluation.export.folder import export_model

pytestmark = pytest.mark.slow


def spec_of(tokenizer, shifted):
    model = {"architecture": f"{own_code.__file__}:Net", "settings": {"shifted": shifted}}
    optimizer = {"name": f"{own_code.__file__}:Momentum", "settings": {"beta": 0.5}}
    return tiny.make_spec(tokenizer, model=model, optimizer=optimizer, train={"clip_norm": None})


def train_with_a_restart(spec, folder):
    engine = tiny.start(spec)
    initial = tiny.whole(engine.weights())
    tiny.take_step(engine, 0, lr=0.5)
    tiny.save(engine, folder)
    engine = tiny.resume(spec, folder)
    tiny.take_step(engine, 1, lr=0.5)
    return initial, tiny.whole(engine.weights()), list(engine.optimizer_state()), engine._root.transform


@pytest.mark.parametrize("shifted", [False, True])
def test_own_model_and_optimizer(tokenizer, tmp_path, shifted):
    spec = spec_of(tokenizer, shifted)
    initial, trained, slots, transform = on_ranks(2, train_with_a_restart, spec, tmp_path)[0]
    assert (transform is None) == shifted  # a head that the fused loss would get wrong is left alone
    assert ("shift/velocity" in slots) == shifted

    model = own_code.Net(tiny.VOCABULARY, shifted=shifted)
    model.load_state_dict(initial)
    optimizer = own_code.Momentum(model.parameters(), lr=0.5, beta=0.5)
    for batch in map(tiny.global_batch, range(2)):
        optimizer.zero_grad()
        logits = model(torch.tensor(batch.input_ids)).flatten(0, 1)
        torch.nn.functional.cross_entropy(logits, torch.tensor(batch.targets).flatten()).backward()
        optimizer.step()
    torch.testing.assert_close(trained, dict(model.state_dict()))

    export_model(spec, trained, tmp_path / "out", merge_adapter=False)
    exported = own_code.Net(**json.loads((tmp_path / "out/model.json").read_text())["arguments"])
    load_safetensors(exported, tmp_path / "out/model.safetensors")
    torch.testing.assert_close(dict(exported.state_dict()), trained, rtol=0, atol=0)
