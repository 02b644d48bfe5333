"""Settings of the whole process that decide speed and bits."""

import ctypes
import os
import platform

import torch

from training.engine.spec import Backends, EngineSpec

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def configure_process(spec: EngineSpec, backends: Backends, device: torch.device) -> None:
    if device.type == "cpu":
        _keep_freed_memory()
    torch.set_num_threads(backends.cpu_threads)
    deterministic = spec.train.determinism != "fast"
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if backends.compile:
        torch.use_deterministic_algorithms(deterministic)
    else:  # the same switch, without importing the compiler
        torch.set_deterministic_debug_mode("error" if deterministic else "default")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def _keep_freed_memory() -> None:
    """glibc returns large blocks to the kernel, and faulting them in again takes a tenth of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)
