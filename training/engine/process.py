"""Settings of the whole process that decide speed and bits."""

import ctypes
import os
import platform

import torch

from training.engine.onednn import use_onednn
from training.settings.resolved import Backends, EngineSpec

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h


def configure_process(spec: EngineSpec, backends: Backends, device: torch.device) -> None:
    _set_malloc({M_MMAP_THRESHOLD: 1 << 20, M_MMAP_MAX: 1 << 16})  # whole tensors come and go during the start
    use_onednn(device.type == "cpu" and backends.cpu_kernels == "onednn")
    torch.set_num_threads(backends.cpu_threads)
    use_deterministic_kernels(spec.determinism != "fast", compiled=backends.compile)


def use_deterministic_kernels(deterministic: bool, *, compiled: bool = False) -> None:
    forbid_tf32()
    if deterministic:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # its size decides which kernels cuBLAS takes
    if compiled:  # this also tells Inductor
        torch.use_deterministic_algorithms(deterministic)
    else:  # the same switch, without importing the compiler
        torch.set_deterministic_debug_mode("error" if deterministic else "default")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def forbid_tf32() -> None:
    """Some images, such as NVIDIA's, have fp32 products computed with ten bits of precision."""
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False


def keep_freed_memory(spec: EngineSpec) -> None:
    """glibc returns large blocks to the kernel, and faulting them in again takes a tenth of a CPU step.

    Keeping them costs a tenth more memory, so a run that gives up speed for memory keeps only those under 8 MB.
    """
    limit = {M_MMAP_THRESHOLD: 8 << 20} if spec.train.activation_checkpointing else {M_MMAP_MAX: 0}
    _set_malloc(limit | {M_TRIM_THRESHOLD: -1})


def _set_malloc(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
