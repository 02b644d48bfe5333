"""The FLOP count against torch's own counter, and the peak that MFU is a share of."""

from itertools import count

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from tests.engine import tiny
from training.trainer import flops


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_neox", "gemma2", "mixtral"])
def test_flops_per_token_are_those_of_the_products_in_a_step(architecture, frozen):
    config = AutoConfig.for_model(architecture, vocab_size=tiny.VOCABULARY, **tiny.SETTINGS[architecture])
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")
    model.requires_grad_(not frozen)
    embedded = model.get_input_embeddings()(torch.arange(tiny.LENGTH)[None]).requires_grad_()
    with FlopCounterMode(display=False) as counter:
        model(inputs_embeds=embedded).logits.sum().backward()
    expected = counter.get_total_flops() / tiny.LENGTH
    assert flops.flops_per_token(model, tiny.LENGTH) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("NVIDIA GB200", 2500), ("NVIDIA B200", 2250)],
)
def test_a_known_gpu_has_its_makers_peak(monkeypatch, name, teraflops):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)  # a stand-in for the card
    assert flops.peak_flops(torch.device("cuda"), torch.bfloat16) == teraflops * 1e12


def test_any_other_device_is_measured_without_drawing_random_numbers(monkeypatch):
    before = torch.get_rng_state()
    monkeypatch.setattr(flops.time, "perf_counter", count().__next__)  # each product takes a second
    assert flops.peak_flops(tiny.CPU, torch.float32) == 2 * 256**3
    assert torch.equal(torch.get_rng_state(), before)


def test_mfu_is_the_share_of_all_gpus_peak_and_a_cpu_has_none(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA H100 80GB HBM3")  # a stand-in
    per_speed = flops.mfu_per_speed(57.9e9, torch.device("cuda"), torch.bfloat16, ranks=64)
    assert 437_000 * per_speed == pytest.approx(0.4, abs=0.001)
    assert flops.mfu_per_speed(57.9e9, tiny.CPU, torch.float32, ranks=1) is None
