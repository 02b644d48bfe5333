"""Has torch.compile write and build its kernels for an H100, without one. It needs triton.

Autograd cannot trace CUDA tensors in a CPU build of torch. So the graphs are traced and split into forward and backward
on the CPU, and moved to a fake GPU before Inductor lowers them. They never run: a call returns uninitialized tensors.
"""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_map_only

from training.trainer.rehearsal.make_believe import GPU, first_rank_of

H100 = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    warp_size=32,
    total_memory=80 << 30,
)


@dataclass
class Kernel:
    name: str
    ptx: list[str]
    """One text for each config, among which a GPU would choose by timing."""
    tuned_later: bool


@dataclass
class Built:
    graphs: list[set[str]] = field(default_factory=list)
    """The operators of each forward and each backward graph."""
    kernels: list[Kernel] = field(default_factory=list)


@contextmanager
def compiling_for_h100():
    from triton.backends.compiler import GPUTarget
    from triton.runtime.driver import driver

    built = Built()

    def build(kernel, *_, **__):
        kernel._precompile_worker()
        tuned_later = kernel._could_rblock_scale or "coordinate_descent_tuning" in kernel.inductor_meta
        ptx = [result.kernel.asm["ptx"] for result in kernel.compile_results]
        built.kernels.append(Kernel(kernel.fn.__name__, ptx, tuned_later))

    def lower_on_gpu(graph, inputs, **options):
        built.graphs.append({str(node.target) for node in graph.graph.nodes if node.op == "call_function"})
        run = _blank_results(graph)
        compile_fx.compile_fx_inner(graph, _move_to_gpu(graph, inputs), **options)
        return run

    driver.set_active(SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32)))
    patches = [
        mock.patch.object(compile_fx, "compile_fx", partial(compile_fx.compile_fx, inner_compile=lower_on_gpu)),
        mock.patch.object(CachingAutotuner, "precompile", build),
        mock.patch.object(CudaInterface, "get_device_properties", lambda *_: H100),
        mock.patch.object(torch.cuda, "get_device_properties", lambda *_: H100),
        mock.patch.object(CudaInterface, "is_bf16_supported", lambda **_: True),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", None, create=True),
        mock.patch.object(FakeTensor, "copy_", lambda *both: torch.ops.aten.copy_(*both)),  # without asking CUDA
        mock.patch("torch._inductor.scheduler.has_triton", lambda: True),
        mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"),
        torch._inductor.config.patch(compile_threads=1, fx_graph_cache=False, use_static_cuda_launcher=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ]
    with first_rank_of(1, "cuda"), ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield built
    torch.compiler.reset()


def _move_to_gpu(graph, inputs):
    mode = detect_fake_mode(inputs)

    def moved(tensor):
        with torch.utils._mode_utils.no_dispatch():
            blank = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return FakeTensor(mode, blank, GPU)

    for node in graph.graph.nodes:
        node.args, node.kwargs = tree_map_only(torch.device, lambda _: GPU, (node.args, node.kwargs))
        if "val" in node.meta:
            node.meta["val"] = tree_map_only(FakeTensor, moved, node.meta["val"])
    graph.recompile()
    return [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]


def _blank_results(graph):
    given = graph.graph.find_nodes(op="placeholder")
    results = [
        given.index(node) if node in given else node and node.meta["val"] for node in graph.graph.output_node().args[0]
    ]

    def blank(like):
        return like if like is None else torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)

    def run(arguments):
        return [arguments[result] if isinstance(result, int) else blank(result) for result in results]

    run._boxed_call = True
    return run
