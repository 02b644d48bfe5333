"""A rehearsal, not a run: the trainer's CUDA branch on tensors without values, as the first rank of 64."""

from collections import Counter, defaultdict
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.engine import tiny
from tests.model import own_code
from tests.trainer.rehearsal.models import LLAMA_8B
from training.devices.catalog import find_gpu
from training.engine.backends import resolve_backends
from training.engine.engine import Engine
from training.engine.loop.tensors import host_copy
from training.engine.optim.sharded import local
from training.model import inputs
from training.model.build import build_skeleton
from training.trainer.rehearsal.fit import Placement, hardware_of
from training.trainer.rehearsal.make_believe import fake_tensors, first_rank_of
from training.trainer.rehearsal.memory import blank_batches

H100 = hardware_of(find_gpu("H100"))
BF16, FP32 = ("cuda", torch.bfloat16), ("cuda", torch.float32)


class Operations(TorchDispatchMode):
    """How often each operation ran, and on which devices and floating dtypes."""

    def __init__(self):
        super().__init__()
        self.counts, self.kinds = Counter(), defaultdict(set)

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        name = operation.name().partition("::")[2].partition(".")[0]
        self.counts[name] += 1
        tensors = [leaf for leaf in tree_leaves(arguments) if torch.is_tensor(leaf) and leaf.is_floating_point()]
        if name != "device":
            self.kinds[name] |= {(tensor.device.type, tensor.dtype) for tensor in tensors}
        return operation(*arguments, **keywords or {})


def step_and_save(spec):
    with first_rank_of(64, "cuda") as device:
        backends = resolve_backends(spec, H100, None)
        skeleton = build_skeleton(spec, backends.precision)
        with fake_tensors(skeleton, device):
            engine = Engine(spec, backends, device, resuming=True, skeleton=skeleton)
            with Operations() as seen:
                engine.step(1, blank_batches(engine), 1, 1e-4)
            state = engine.weights() | engine.optimizer_state()
            saved = {name: host_copy(tensor, None) for name, tensor in state.items()}
    return seen, state, saved


def rehearse(tokenizer, settings):
    train = {"global_batch_size": 128, "micro_batch_size": 1, "compile": False, "loss_backend": "chunked"}
    spec = tiny.make_spec(
        tokenizer,
        model={"settings": settings},
        train=train,
        optimizer={"backend": "torch"},
        sequence_length=8192,
        devices_per_node=8,
    )
    seen, state, saved = step_and_save(spec)
    assert seen.kinds["mm"] == seen.kinds["_scaled_dot_product_flash_attention"] == {BF16}
    assert seen.kinds["_allgather_base_"] == {BF16}
    assert seen.kinds["alltoall_base_"] == {BF16, FP32}  # a micro-batch's gradient within a node, and sums between them
    assert seen.kinds["log_softmax"] == seen.kinds["_fused_adamw_"] == {FP32}
    assert {(local(tensor).device.type, tensor.dtype) for tensor in state.values()} == {FP32}
    assert {(local(tensor).device.type, tensor.dtype) for tensor in saved.values()} == {("cpu", torch.float32)}
    return seen.counts, saved


@pytest.mark.slow
def test_a_step_and_a_save_of_llama_8b(tokenizer):
    counts, saved = rehearse(tokenizer, LLAMA_8B)
    assert counts["alltoall_base_"] == 2 * 2 * 33  # rounds x (within a node and between nodes) x (blocks and the root)
    assert counts["log_softmax"] == 2 * 2  # rounds x chunks of logits
    shards = [tensor for tensor in saved.values() if tensor.ndim]
    assert sum(tensor.numel() for tensor in shards) == 3 * 8_030_261_248
    assert sum(local(tensor).numel() for tensor in shards) == 3 * 8_030_261_248 // 64


ONE_BLOCK = LLAMA_8B | {"num_hidden_layers": 1}


def test_it_fails_on_a_tensor_that_stays_on_the_host(tokenizer, request):
    request.addfinalizer(FakeTensorMode.cache_clear)  # or later tests would get what the wrong `new_zeros` has made
    zeros = torch.Tensor.new_zeros
    with (
        mock.patch.object(torch.Tensor, "new_zeros", lambda *given, **more: zeros(*given, **more).cpu()),
        pytest.raises(RuntimeError, match=r"(?i)device"),
    ):
        rehearse(tokenizer, ONE_BLOCK)
    with (
        mock.patch.object(inputs, "_send", lambda array, _: torch.from_numpy(array)),
        pytest.raises(RuntimeError, match=r"(?i)device"),
    ):
        rehearse(tokenizer, ONE_BLOCK)


def test_it_fails_on_a_wrong_dtype(tokenizer):
    with (
        mock.patch.dict("training.model.precision.COMPUTE_DTYPE", {"bf16-mixed": torch.float16}),
        pytest.raises(AssertionError, match="float16"),
    ):
        rehearse(tokenizer, ONE_BLOCK)


OTHER_PATHS = {
    "hybrid": {"train": {"sharding": "hybrid", "activation_checkpointing": "selective"}},
    "fp16": {"architecture": "gpt2", "train": {"precision": "fp16-mixed", "activation_checkpointing": True}},
    "isolated": {"isolate_documents": True},
    "isolated, sdpa": {"isolate_documents": True, "model": {"attention": "sdpa"}},
    "window": {"architecture": "mistral", "model": {"attention": "sdpa"}},
    "soft cap": {"architecture": "gemma2"},
    "experts": {"architecture": "mixtral"},
    "lora": {"peft": {}},
    "fp8": {"model": {"settings": tiny.SIXTEENS}, "train": {"fp8": True}},
    "anyprecision": {"train": {"precision": "bf16-true"}, "optimizer": {"name": "anyprecision"}},
    "z-loss": {"objective": {"z_loss": 1e-4}},
    "dpo": {"objective": {"name": "dpo"}, "has_pairs": True},
    "distill": {"objective": {"name": "distill", "teacher": "it"}},
    "own objective": {"objective": {"name": f"{own_code.__file__}:Focal", "settings": {"gamma": 2}}},
    "average and ramp": {"train": {"ema": 0.9, "batch_ramp": {0: 8, 5: 16}, "global_batch_size": 16}},
    "split": {"train": {"context_parallel": 2}, "isolate_documents": True},
}


@pytest.mark.slow
@pytest.mark.parametrize("case", OTHER_PATHS)
def test_other_paths_get_through_a_step(tokenizer, tmp_path, case):
    teacher = tiny.write_pretrained(tmp_path, "qwen2") if case == "distill" else None
    spec = tiny.make_spec(tokenizer, devices_per_node=2, teacher=teacher, **OTHER_PATHS[case])
    need = Placement(spec, H100, nodes=2).need()
    assert need.rehearsed and need.bytes > 0


def test_a_step_of_muon(tokenizer):
    train = {"global_batch_size": 64, "micro_batch_size": 1, "compile": False, "loss_backend": "chunked"}
    settings = {"settings": LLAMA_8B | {"num_hidden_layers": 2}}
    spec = tiny.make_spec(tokenizer, model=settings, train=train, optimizer={"name": "muon"}, sequence_length=8192)
    seen, state, _ = step_and_save(spec)
    assert seen.kinds["addmm"] == seen.kinds["alltoall_base_"] == {BF16}
    assert seen.counts["addmm"] == 2 * 5  # this rank's one matrix of the 14, in five iterations
    assert sum(key.endswith("momentum_buffer") for key in state) == 14
    assert {(local(tensor).device.type, tensor.dtype) for tensor in state.values()} == {FP32}
