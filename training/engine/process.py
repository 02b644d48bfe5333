"""Settings of the whole process that decide speed and bits."""

import os

import torch

from training.engine.spec import Backends, EngineSpec


def configure_process(spec: EngineSpec, backends: Backends) -> None:
    torch.set_num_threads(backends.cpu_threads)
    deterministic = spec.train.determinism != "fast"
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if backends.compile:
        torch.use_deterministic_algorithms(deterministic)
    else:  # the same switch, without importing the compiler
        torch.set_deterministic_debug_mode("error" if deterministic else "default")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
