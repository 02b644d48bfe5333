"""Real pretrained models start from the loss that plain transformers gives."""

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.engine import tiny
from tests.ranks import on_ranks
from training.data.batches.samples import MicroBatch

pytestmark = pytest.mark.slow

TEXT = "The river rises in the hills to the north, and flows through three towns before it reaches the sea."


@torch.no_grad()
def ours_and_plain(spec, batch):
    model = AutoModelForCausalLM.from_pretrained(spec.pretrained, dtype=torch.float32)
    return tiny.start(spec).sums(batch)["loss"], tiny.plain_loss_sum(model, batch).item()


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m"])
def test_step_zero_loss(name):
    folder = snapshot_download(
        name, allow_patterns=["*.json", "merges.txt", "model.safetensors"], ignore_patterns="*/*"
    )
    tokens = np.array([AutoTokenizer.from_pretrained(folder)(TEXT).input_ids])
    batch = MicroBatch(tokens[:, :-1], tokens[:, 1:], None)
    spec = tiny.make_spec(folder, pretrained=folder, sequence_length=64)
    for ranks in (1, 2):
        for ours, plain in on_ranks(ranks, ours_and_plain, spec, batch):
            assert ours == pytest.approx(plain, rel=1e-6)
