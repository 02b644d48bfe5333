"""Lets one process without a GPU act as the first rank of a job, on fake tensors and a fake process group.

Fake tensors have a shape, a dtype and a device, and refuse to mix devices, but hold no values and take no memory.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

GPU = torch.device("cuda", 0)


class _Stream:
    """Stands in for CUDA's streams and events alike: nothing runs, so there is nothing to wait for."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def _nothing(self, *_: Any) -> "_Stream":
        return self

    record = record_event = wait = wait_event = wait_stream = synchronize = _nothing


_CUDA: dict[str, Any] = {
    "Stream": _Stream,
    "Event": _Stream,
    "current_stream": _Stream,
    "stream": lambda _: nullcontext(),
    "current_device": lambda: 0,
    "device_count": lambda: 1,
    "get_device_capability": lambda *_: (9, 0),
    "get_device_properties": lambda _: SimpleNamespace(major=9, minor=0, memory_clock_rate=2e6, memory_bus_width=5120),
    "is_initialized": lambda: True,
    "is_current_stream_capturing": lambda: False,
    "_lazy_init": lambda: None,
    "manual_seed": lambda _: None,
    "manual_seed_all": lambda _: None,
    "set_device": lambda _: None,
}


def _fused_attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **options: Any) -> Tensor:
    """What torch chooses on a GPU. Without one it would choose the plain formula, which keeps an L x L matrix."""
    aten, common = torch.ops.aten, (options.get("dropout_p", 0.0), options.get("is_causal", False))
    if attn_mask is None and query.itemsize == 2:
        return aten._scaled_dot_product_flash_attention(query, key, value, *common)[0]
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    bias = attn_mask if attn_mask is None else attn_mask.to(query.dtype).expand(*query.shape[:3], -1)
    return aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, *common)[0]


class _FlashAttention:
    """flash-attn's functions through torch's copy of its kernel, which keeps the same tensors."""

    @staticmethod
    def flash_attn_func(*rows: Tensor, **_: Any) -> Tensor:
        return _fused_attention(*(each.transpose(1, 2) for each in rows), is_causal=True).transpose(1, 2)

    @staticmethod
    def flash_attn_varlen_func(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        return _FlashAttention.flash_attn_func(query[None], key[None], value[None])[0]


# Where the trainer reads a value, it is told that all is well.
_ANSWERS: dict[str, Any] = {
    "item": lambda tensor: 1,
    "tolist": lambda tensor: [1.0] * len(tensor),
    "__int__": lambda tensor: 1,
    "__bool__": lambda tensor: False,
    "pin_memory": lambda tensor: tensor,
    "copy_": lambda *both, **options: torch.ops.aten.copy_(*both, **options),  # the method would ask CUDA first
    "is_cuda": property(lambda tensor: tensor.device.type == "cuda"),
    "is_cpu": property(lambda tensor: tensor.device.type == "cpu"),
}


class _GpuInPythonOnly(TorchDispatchMode):
    """Python, and the check that devices agree, see `cuda:N`. torch's C++ side is told `cpu:N` instead.

    Otherwise autograd would ask CUDA for streams, which fails on a machine without a GPU. The real CPU has no number.
    """

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if any(kind not in (Tensor, FakeTensor) for kind in types):  # a DTensor first turns it into plain operations
            return NotImplemented
        keywords = dict(keywords or {})
        if operation is torch.ops.prim.device.default:
            device = operation(*arguments)
            return torch.device("cpu", device.index) if device.type == "cuda" else device
        if (device := keywords.get("device")) and device.type == "cpu" and device.index is not None:
            keywords["device"] = torch.device("cuda", device.index)
        if operation is torch.ops.aten._to_copy.default and device and device.type == "cuda":
            tensor = arguments[0]
            if (device, keywords.get("dtype", tensor.dtype)) == (tensor.device, tensor.dtype):
                return torch.ops.aten.alias(tensor)  # C++ took it for a move between devices
        return operation(*arguments, **keywords)


@contextmanager
def first_rank_of(ranks: int, device_type: str) -> Iterator[torch.device]:
    with ExitStack() as stack:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
        stack.callback(dist.destroy_process_group)
        if device_type == "cuda":
            stack.enter_context(mock.patch.multiple(torch.cuda, **_CUDA))
            stack.enter_context(mock.patch("torch.nn.functional.scaled_dot_product_attention", _fused_attention))
            stack.enter_context(mock.patch("training.model.attention._flash_library", lambda _: _FlashAttention))
        yield GPU if device_type == "cuda" else torch.device("cpu")


@contextmanager
def fake_tensors(skeleton: nn.Module, device: torch.device) -> Iterator[None]:
    """The skeleton's buffers become fake too."""

    def real_mesh(*arguments: Any, **keywords: Any) -> DeviceMesh:  # it computes with the ranks' numbers
        with _disable_current_modes():
            return init_device_mesh(*arguments, **keywords)

    with (
        mock.patch("training.engine.sharding.init_device_mesh", real_mesh),
        mock.patch.multiple(FakeTensor, **_ANSWERS),
        mock.patch("training.engine.engine.check_model"),  # it computes with real values, and is no part of a step
        mock.patch("torch.allclose", lambda *_, **__: True),
        FakeTensorMode(allow_non_fake_inputs=True),
        _GpuInPythonOnly(),
    ):
        for module in skeleton.modules():
            for name, buffer in module.named_buffers(recurse=False):
                module._buffers[name] = torch.empty(buffer.shape, dtype=buffer.dtype, device=device)
        yield
