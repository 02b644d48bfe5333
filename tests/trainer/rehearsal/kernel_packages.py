"""Runs a function in a process that can import triton and flash-attn, which no other test may see."""

import os
import pickle
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pytest

FOLDER = Path(sys.prefix, "kernels")


def with_kernel_packages(function, *arguments, **variables):
    """Calls a module-level function there, with these environment variables, and returns its result."""
    if not (FOLDER / "triton").exists():
        pytest.skip(f"`make test` installs triton and flash-attn into {FOLDER}, on Linux")
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "call")
        exchange.write_bytes(pickle.dumps((function.__module__, function.__name__, arguments)))
        path = os.pathsep.join([str(Path(__file__).parents[3]), str(FOLDER)])
        caches = {"TRITON_CACHE_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": folder}
        environment = os.environ | caches | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | variables
        subprocess.run([sys.executable, "-m", __name__, exchange], env=environment, check=True)
        return pickle.loads(exchange.read_bytes())


if __name__ == "__main__":
    sys.modules["flash_attn_2_cuda"] = ModuleType("flash_attn_2_cuda")  # flash-attn is installed without it
    exchange = Path(sys.argv[1])
    module, name, arguments = pickle.loads(exchange.read_bytes())
    exchange.write_bytes(pickle.dumps(getattr(import_module(module), name)(*arguments)))
