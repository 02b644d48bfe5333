"""The kernels that Inductor writes for Llama 8B under `exact`, built for an H100. None of them is run."""

import re
from unittest import mock

import numpy as np
import pytest
import torch

from tests.engine import tiny
from tests.trainer.rehearsal.h100_compiler import compiling_for_h100
from tests.trainer.rehearsal.kernel_packages import with_kernel_packages
from tests.trainer.rehearsal.models import LLAMA_8B
from training.data.batches.samples import MicroBatch
from training.engine.transforms import compiled_loss_kernel, transform_block
from training.model import attention, fused_loss
from training.model.build import build_skeleton, materialize
from training.model.fp8 import use_fp8
from training.model.inputs import to_device
from training.model.loss_kernels import LogitTransform
from training.model.structure import blocks_of

pytestmark = pytest.mark.slow

LENGTH = 8192
# Each of these alone would have Inductor time kernels.
SITE_VARIABLES = {
    f"TORCHINDUCTOR_{name}": "1"
    for name in (
        "MAX_AUTOTUNE",
        "MAX_AUTOTUNE_POINTWISE",
        "MAX_AUTOTUNE_GEMM",
        "COORDINATE_DESCENT_TUNING",
        "BENCHMARK_FUSION",
        "MULTI_KERNEL",
    )
}
BLOCKS = {
    "plain": {},
    "documents, torch": {"isolated": True, "checkpointing": "selective"},
    "documents, flash-attn": {"isolated": True, "checkpointing": "selective", "backend": "flash"},
    "fp8": {"fp8": True},
}


def compile_block(tokenizer, backend="sdpa", checkpointing=False, isolated=False, fp8=False):
    settings = LLAMA_8B | {"num_hidden_layers": 1, "vocab_size": tiny.VOCABULARY}
    spec = tiny.make_spec(tokenizer, model={"settings": settings}, sequence_length=LENGTH)
    model = build_skeleton(spec, "bf16-mixed", attention.stock_implementation(backend)).model.train()
    materialize(model, lambda _, like: torch.empty(like.shape, dtype=torch.bfloat16))
    attention.use_mask_free_attention(model.config, backend, LENGTH)
    (block,) = blocks_of(model)
    if fp8:
        use_fp8(block, emulated=False)
    transform_block(block, checkpointing, compiled=True)
    model.norm = torch.nn.Identity()  # it would compute, on the CPU
    tokens = np.zeros((1, LENGTH), dtype=np.int64)
    for longest in (3000, LENGTH, 50) if isolated else (None,):
        inputs = to_device(MicroBatch(tokens, tokens, longest and np.arange(LENGTH)[None] % longest), tiny.CPU)
        options = {"position_ids": inputs.position_ids, "documents": inputs.documents, "use_cache": False}
        hidden = model(inputs.input_ids, **options).last_hidden_state
        torch.autograd.grad(hidden, list(block.parameters()), torch.empty_like(hidden))


def compile_loss():
    vocabulary = LLAMA_8B["vocab_size"]
    with mock.patch.dict(fused_loss.LOGITS_PER_CHUNK, cpu=fused_loss.LOGITS_PER_CHUNK["cuda"]):
        logits = torch.empty(fused_loss.chunk_rows(vocabulary, tiny.CPU), vocabulary, dtype=torch.bfloat16)
        compiled_loss_kernel()(logits, torch.empty(len(logits), dtype=torch.int64), LogitTransform(), None)


def compile_with_the_flag_alone():
    defaults = {"max_autotune": False, "max_autotune_pointwise": False, "coordinate_descent_tuning": False}
    torch.compile(torch.sin, options=defaults)(torch.empty(LENGTH, 4096))


def compile_under_fast():
    torch.use_deterministic_algorithms(False)
    block = torch.nn.Module()
    block.forward = lambda total, places, values: total.index_add_(0, places, values)
    transform_block(block, False, compiled=True)
    block(torch.empty(64), torch.zeros(128, dtype=torch.int64), torch.empty(128))


def build_all(tokenizer):
    import flash_attn

    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    work = {name: lambda case=case: compile_block(tokenizer, **case) for name, case in BLOCKS.items()}
    work |= {"loss": compile_loss, "flag alone": compile_with_the_flag_alone, "fast": compile_under_fast}
    found = {}
    for name, compile_it in work.items():
        with (
            compiling_for_h100() as found[name],
            mock.patch.object(attention, "_runs_flash_kernels", lambda _: True),
            mock.patch.object(attention, "_flash_library", lambda _: flash_attn),
        ):
            compile_it()
    return found


@pytest.fixture(scope="module")
def built(tokenizer):
    return with_kernel_packages(build_all, tokenizer, **SITE_VARIABLES)


def with_atomics(kernels):
    return [kernel.name for kernel in kernels if re.search(r"^\s*(@\S+\s+)?(atom|red)\.", kernel.ptx[0], re.MULTILINE)]


def timed(kernels):
    return [kernel.name for kernel in kernels if len(kernel.ptx) > 1 or kernel.tuned_later]


@pytest.mark.parametrize("name", [*BLOCKS, "loss"])
def test_every_kernel_builds_and_none_adds_atomically_or_is_chosen_by_timing(built, name):
    kernels = built[name].kernels
    assert kernels and all(".target sm_90" in kernel.ptx[0] for kernel in kernels)
    assert with_atomics(kernels) == timed(kernels) == []


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_is_one_graph_each_way_whatever_its_documents(built, name):
    assert len(built[name].graphs) == 2


def test_both_faults_would_be_seen(built):
    assert timed(built["flag alone"].kernels) and with_atomics(built["fast"].kernels)
