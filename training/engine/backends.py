"""Settles every `auto` of the engine, once and alike on all ranks."""

import importlib
import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from training.engine.messages import from_all_ranks
from training.engine.micro_batch import choose_micro_batch_size
from training.engine.spec import Backends, EngineSpec
from training.errors import UserError, notify
from training.model.attention import supported_backends
from training.model.config import build_config, is_user_model

# `amp_C` holds the kernels of NVIDIA's apex. PyPI's `apex` is an unrelated package.
GPU_LIBRARIES = {"apex": ("apex.optimizers", "amp_C"), "flash-attn": ("flash_attn", "flash_attn.losses.cross_entropy")}


@dataclass(frozen=True)
class Hardware:
    libraries: frozenset[str]
    memory: int
    cores: int
    has_bf16: bool


def resolve_backends(spec: EngineSpec, device: torch.device, stored: Backends | None) -> Backends:
    """`stored` is the answer of the run's first start: an `auto` keeps that value."""
    hardware = _common_hardware(spec, device)
    train, on_gpu = spec.train, device.type == "cuda"

    def settle(field: str, setting: Any, default: Any) -> Any:
        return setting if setting != "auto" else getattr(stored, field) if stored else default

    def choose(field: str, key: str, setting: str, obstacles: dict[str, str | None]) -> Any:
        """`obstacles` says for each backend, fastest first, why it cannot be used."""
        best = next(name for name, obstacle in obstacles.items() if not obstacle)
        wanted = settle(field, setting, best)
        if not obstacles[wanted]:
            return wanted
        if setting != "auto":
            raise UserError(f"{key}: {wanted} {obstacles[wanted]}. Set it to auto or {best}")
        problem = f"{key}: this run started with {wanted}, which {obstacles[wanted]}"
        if spec.exact:
            raise UserError(f"{problem}. Under `determinism: exact` it cannot go on with another backend")
        warn_once(f"{problem}. Going on with {best}, which rounds differently")
        return best

    def missing(library: str) -> str | None:
        return None if library in hardware.libraries else f"needs a GPU and {library} installed on every node"

    gpu_precision = "bf16-mixed" if hardware.has_bf16 else "fp16-mixed"
    precision = settle("precision", train.precision, gpu_precision if on_gpu else "fp32")
    supported = ["eager"] if is_user_model(spec) else supported_backends(build_config(spec))
    attention = {name: None if name in supported else "does not suit this model" for name in ("flash", "sdpa", "eager")}
    attention["flash"] = (
        missing("flash-attn") or attention["flash"] or ("needs 16-bit precision" if precision == "fp32" else None)
    )
    suits_apex = spec.optimizer.name == "adamw" and precision != "bf16-true"
    optimizer = {"apex": missing("apex") or (None if suits_apex else "needs adamw on fp32 weights"), "torch": None}
    compiles = not (spec.model.quantization or (spec.peft and spec.peft.method == "llama_adapter"))
    return Backends(
        precision=precision,
        attention=choose("attention", "model.attention", spec.model.attention, attention),
        optimizer=choose("optimizer", "optimizer.backend", spec.optimizer.backend, optimizer),
        loss=choose(
            "loss", "train.loss_backend", train.loss_backend, {"flash": missing("flash-attn"), "chunked": None}
        ),
        compile=settle("compile", train.compile, on_gpu and compiles and not spec.exact),
        micro_batch_size=_micro_batch_size(spec, precision, device, hardware, stored),
        cpu_threads=_cpu_threads(spec, hardware, stored),
    )


def warn_once(message: str) -> None:
    if dist.get_rank() == 0:
        notify(f"warning: {message}")


def _cpu_threads(spec: EngineSpec, hardware: Hardware, stored: Backends | None) -> int:
    if spec.train.cpu_threads != "auto":
        return spec.train.cpu_threads
    # Never more than the share of cores, which shrinks when a run resumes on more ranks.
    return 1 if spec.exact else min(hardware.cores, stored.cpu_threads if stored else hardware.cores)


def _micro_batch_size(
    spec: EngineSpec, precision: str, device: torch.device, hardware: Hardware, stored: Backends | None
) -> int:
    rows, ranks = spec.train.global_batch_size, dist.get_world_size()
    if spec.train.micro_batch_size != "auto":
        return spec.train.micro_batch_size
    if stored and rows % stored.micro_batch_size == 0 and (spec.exact or rows // stored.micro_batch_size >= ranks):
        return stored.micro_batch_size
    return choose_micro_batch_size(spec, precision, device.type, hardware.memory, ranks)


def _common_hardware(spec: EngineSpec, device: torch.device) -> Hardware:
    """What every rank has."""
    found = from_all_ranks(_own_hardware(spec, device))
    return Hardware(
        libraries=frozenset.intersection(*(hardware.libraries for hardware in found)),
        memory=min(hardware.memory for hardware in found),
        cores=min(hardware.cores for hardware in found),
        has_bf16=all(hardware.has_bf16 for hardware in found),
    )


def _own_hardware(spec: EngineSpec, device: torch.device) -> Hardware:
    node_cores = os.cpu_count() or 1
    own_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else node_cores
    cores = max(1, min(own_cores, node_cores // spec.devices_per_node))
    if device.type != "cuda":
        return Hardware(frozenset(), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), cores, has_bf16=True)
    gpu = torch.cuda.get_device_properties(device)
    libraries = {name for name, modules in GPU_LIBRARIES.items() if all(map(_imports, modules))}
    if gpu.major < 8:
        libraries.discard("flash-attn")
    return Hardware(frozenset(libraries), gpu.total_memory, cores, has_bf16=gpu.major >= 8)


def _imports(module: str) -> bool:
    """A build for another torch or CUDA is installed, but fails here."""
    try:
        importlib.import_module(module)
    except (ImportError, OSError):
        return False
    return True
