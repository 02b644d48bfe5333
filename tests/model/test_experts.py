"""Experts train at sizes that torch's grouped matrix product does not take."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.engine import tiny
from training.evaluation.export.folder import export_model
from training.model.build import build_model
from training.model.structure import saved_weights


@pytest.mark.parametrize(
    ("sizes", "precision", "is_grouped"),
    [
        ({"intermediate_size": 30}, "fp32", False),
        ({"hidden_size": 22, "head_dim": 12}, "fp32", False),
        ({"intermediate_size": 36}, "bf16-true", False),
        ({"intermediate_size": 36}, "fp32", True),
        ({"intermediate_size": 40}, "bf16-true", True),
    ],
)
def test_experts_of_any_size_get_the_gradients_of_a_plain_loop(tokenizer, tmp_path, sizes, precision, is_grouped):
    folder, batch = tiny.write_pretrained(tmp_path, "mixtral", **sizes), tiny.global_batch(1, rows=2)
    model = build_model(tiny.make_spec(tokenizer, pretrained=folder), precision)
    with torch.profiler.profile() as profile:
        tiny.plain_loss_sum(model, batch).backward()
    # The two ways round differently, so sizes that suit the grouped product have to stay with it.
    assert any("grouped_mm" in event.name for event in profile.events()) == is_grouped

    plain = AutoModelForCausalLM.from_pretrained(
        folder, dtype=model.dtype, attn_implementation="eager", experts_implementation="eager"
    )
    tiny.plain_loss_sum(plain, batch).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() <= (1e-5 if precision == "fp32" else 0.05) * theirs.grad.norm()


@pytest.mark.parametrize("size", [30, 32])
def test_the_export_runs_as_transformers_loads_it(tokenizer, tmp_path, size):
    spec = tiny.make_spec(tokenizer, pretrained=tiny.write_pretrained(tmp_path, "mixtral", intermediate_size=size))
    model, batch = build_model(spec, "fp32").eval(), tiny.global_batch(1, rows=2)
    export_model(spec, saved_weights(model), tmp_path / "export", merge_adapter=False)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    with torch.profiler.profile() as profile:
        assert tiny.plain_loss_sum(loaded, batch).item() == pytest.approx(tiny.plain_loss_sum(model, batch).item())
    assert any("grouped_mm" in event.name for event in profile.events()) == (size == 32)
