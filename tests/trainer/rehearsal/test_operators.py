"""The operators of a step on fake CUDA tensors: none is nondeterministic, and the host waits for the device once."""

import re
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.engine import tiny
from tests.model import own_code
from training.devices.catalog import find_gpu
from training.engine.backends import resolve_backends
from training.engine.engine import Engine
from training.model.attention import stock_implementation
from training.model.build import build_skeleton
from training.model.teacher import teacher_attention, teacher_skeleton
from training.trainer.digest import WeightsDigest
from training.trainer.pace.stopwatch import Stopwatch
from training.trainer.rehearsal.fit import hardware_of
from training.trainer.rehearsal.make_believe import fake_tensors, first_rank_of
from training.trainer.rehearsal.memory import blank_batches

CASES = {
    **{family: {"architecture": family} for family in tiny.SETTINGS},
    "isolated": {"isolate_documents": True},
    "split": {"train": {"context_parallel": 2}},
    "hybrid": {"train": {"sharding": "hybrid", "activation_checkpointing": True}},
    "unsharded, averaged": {"train": {"sharding": "none", "ema": 0.9}},
    "fp8": {"model": {"settings": tiny.SIXTEENS}, "train": {"fp8": True}},
    "lora": {"peft": {}},
    "muon": {"optimizer": {"name": "muon"}},
    "anyprecision": {"train": {"precision": "bf16-true"}, "optimizer": {"name": "anyprecision"}},
    "z-loss": {"objective": {"z_loss": 1e-4}},
    "dpo": {"objective": {"name": "dpo"}, "has_pairs": True},
    "grpo": {"objective": {"name": "grpo", "rewards": [{"function": "regex", "pattern": "."}], "beta": 0.1}},
    "distill": {"objective": {"name": "distill", "teacher": "it"}},
    "own objective": {"objective": {"name": f"{own_code.__file__}:Focal", "settings": {"gamma": 2}}},
}


def plain(name):
    return name.lower().replace("_", "").removesuffix("forward").removesuffix("backward")


def torchs_list():
    """From its documentation: the operators that have no deterministic kernel."""
    listed = torch.use_deterministic_algorithms.__doc__.partition("operations will throw")[2].partition("In addition")[
        0
    ]
    names = {plain(name) for name in re.findall(r"\* :\w+:`[\w.]*?(\w+)`", listed)}
    return names - {"nllloss"} | {"nllloss2d"}  # only its kernel for images adds atomically


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.nondeterministic, self.waits, self._listed = set(), [], torchs_list()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        name, keywords = operation.name().partition("::")[2].partition(".")[0], keywords or {}
        tensors = [leaf for leaf in tree_leaves(arguments) if torch.is_tensor(leaf)]
        result = operation(*arguments, **keywords)
        if name != "device" and any(tensor.is_cuda for tensor in tensors):
            # Integers add up to the same in any order.
            if plain(name) in self._listed and any(tensor.is_floating_point() for tensor in tensors):
                self.nondeterministic.add(name)
            reads_values = {torch.Tag.data_dependent_output} & set(operation.tags) or name in ("nonzero", "bincount")
            if reads_values or (
                name in ("_to_copy", "copy_") and not result.is_cuda and not keywords.get("non_blocking")
            ):
                self.waits.append(name)
        return result

    def counting(self, method):
        """The rehearsal answers these itself, so they never become operators."""
        answer = getattr(FakeTensor, method)

        def counted(tensor):
            self.waits += [method] * tensor.is_cuda
            return answer(tensor)

        return mock.patch.object(FakeTensor, method, counted)


def watch_a_step(spec, meanwhile=lambda engine: None, afterwards=lambda engine: None):
    with first_rank_of(4 if spec.train.context_parallel > 1 else 2, "cuda") as device:
        own_kernels = {"compile": False, "optimizer": "torch", "loss": "chunked"}
        backends = resolve_backends(spec, hardware_of(find_gpu("H100")), None).model_copy(update=own_kernels)
        skeleton = build_skeleton(spec, backends.precision, stock_implementation(backends.attention))
        teacher = spec.teacher and teacher_skeleton(spec, "bf16-mixed", teacher_attention(spec, backends.attention))
        with fake_tensors(torch.nn.ModuleList(filter(None, [skeleton, teacher])), device), ExitStack() as stack:
            engine = Engine(spec, backends, device, resuming=True, skeleton=skeleton, teacher_skeleton=teacher)
            assert torch.are_deterministic_algorithms_enabled()  # which the operators with two kernels go by
            watch = stack.enter_context(Watch())
            for method in ("item", "tolist", "__int__", "__bool__"):
                stack.enter_context(watch.counting(method))
            engine.step(1, blank_batches(engine), 1, 1e-4, before_update=lambda: meanwhile(engine))
            afterwards(engine)
    return watch


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_step_is_deterministic_and_waits_once(tokenizer, tmp_path, case):
    teacher = tiny.write_pretrained(tmp_path, "qwen2") if case == "distill" else None
    watch = watch_a_step(tiny.make_spec(tokenizer, teacher=teacher, **CASES[case]))
    assert (watch.nondeterministic, watch.waits) == (set(), ["tolist"])


def test_the_digest_and_the_stopwatch_add_no_wait(tokenizer):
    def as_the_trainer_does(engine):
        with Stopwatch(engine.units, engine.device).timing_first_pass():
            engine.dry_passes(1, blank_batches(engine))
        digests.append(WeightsDigest(engine.module, engine.device).take())

    digests = []
    watch = watch_a_step(tiny.make_spec(tokenizer), afterwards=as_the_trainer_does)
    assert (watch.nondeterministic, watch.waits, len(digests)) == (set(), ["tolist"], 1)


def test_both_faults_would_be_seen(tokenizer):
    watch = watch_a_step(tiny.make_spec(tokenizer), lambda engine: torch.ones(9, device=engine.device).cumsum(0).cpu())
    assert (watch.nondeterministic, watch.waits) == ({"cumsum"}, ["_to_copy", "tolist"])
