"""Says why a job that was given GPUs cannot use them. torch itself only answers that CUDA is not available."""

import ctypes
import os
import socket
import subprocess
from contextlib import suppress

import torch

from training.errors import UserError

# The oldest NVIDIA driver for each major version of CUDA. Within a major version, any minor one runs.
OLDEST_DRIVER = {12: 525, 13: 580}


def require_gpu() -> None:
    """Initialises CUDA's driver, so a process that forks later must not call it."""
    built_for, node = torch.version.cuda, socket.gethostname()
    driver = _cuda_of_driver() if built_for else None
    # Before torch is asked: with PYTORCH_NVML_BASED_CUDA_CHECK it counts GPUs that it cannot use.
    if built_for and driver and driver[0] < int(built_for.partition(".")[0]):
        raise UserError(f"resources.device: {_driver_too_old(node, driver, built_for)}")
    if torch.cuda.is_available():
        return
    if not built_for:
        problem = f"torch {torch.__version__} is not a CUDA build. Install one (docs/cluster.md)"
    elif not driver:
        problem = (
            f"no GPU is visible on {node}, where NVIDIA's driver (libcuda.so.1) is not found. "
            "Run on a node with GPUs (resources.partition), and start a container with `--nv`"
        )
    else:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        problem = (
            f"no GPU is visible on {node}, although its driver suits torch. CUDA_VISIBLE_DEVICES is "
            f"{'not set' if visible is None else repr(visible)}. See what `nvidia-smi` lists inside the job"
        )
    raise UserError(f"resources.device: {problem}. To train without GPUs, set it to cpu")


def cuda_libraries() -> dict[str, str]:
    """The versions that this process has loaded, however they were installed. One that does not tell is left out."""
    found = {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    with suppress(OSError):
        found["cublas"] = str(ctypes.CDLL(f"libcublasLt.so.{found['cuda'].partition('.')[0]}").cublasLtGetVersion())
    with suppress(OSError, subprocess.CalledProcessError):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        found["driver"] = subprocess.check_output(query, text=True).partition("\n")[0]
    return found


def _driver_too_old(node: str, driver: tuple[int, int], built_for: str) -> str:
    major = int(built_for.partition(".")[0])
    needed = f"driver {OLDEST_DRIVER[major]} or later" if major in OLDEST_DRIVER else f"a driver for CUDA {major}"
    way_on = "Have the driver updated"
    if driver[0] in OLDEST_DRIVER:  # no torch that samerun supports is built for an older CUDA than these
        way_on += f", or install a torch that is built for CUDA {driver[0]} (docs/cluster.md)"
    return (
        f"the NVIDIA driver on {node} is too old. It supports CUDA {driver[0]}.{driver[1]}, and torch "
        f"{torch.__version__} is built for CUDA {built_for}, which needs {needed}. {way_on}"
    )


def _cuda_of_driver() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, as `nvidia-smi` shows it; None without a driver."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.pointer(version))
    except OSError:
        return None
    return None if failed or not version.value else (version.value // 1000, version.value % 1000 // 10)
