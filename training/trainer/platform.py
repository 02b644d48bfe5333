"""The hardware and the packages that a job trains on, and whether they are those that its run began on."""

import importlib.metadata
import platform
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from training.devices.driver import cuda_libraries
from training.devices.local import processor_name
from training.engine.between_ranks import from_all_ranks, from_first_rank
from training.engine.engine import Engine
from training.store.attempts import setup_of
from training.store.checkpoints import Checkpoint
from training.store.run.platform import other_platform
from training.store.run.spec import RunSpec
from training.trainer.flops import flops_per_token

PACKAGES = ("samerun", "torch", "transformers", "tokenizers", "numpy", "peft", "bitsandbytes", "flash-attn", "apex")
GPU_PACKAGES = ("flash-attn-3", "triton", "pytorch-triton")

Setup = dict[str, Any]


def describe_setup(engine: Engine) -> Setup:
    device, train = engine.device, engine.spec.train
    packages = {"python": platform.python_version()}
    for name in PACKAGES + GPU_PACKAGES * (device.type == "cuda") + ("torchao",) * train.fp8:
        with suppress(importlib.metadata.PackageNotFoundError):
            packages[name] = importlib.metadata.version(name)
    hardware: dict[str, Any] = {"device": device.type}
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        # Attention and cuBLAS split their sums by the number of multiprocessors.
        hardware |= {"name": gpu.name, "multiprocessors": gpu.multi_processor_count}
        packages |= cuda_libraries()
    else:
        hardware["name"] = f"{processor_name()} ({torch.backends.cpu.get_cpu_capability()})"
    return {
        "backends": engine.backends.model_dump(),
        "packages": packages,
        "hardware": hardware,
        "layout": {"ranks": dist.get_world_size(), "sharding": train.sharding},
        "parameters": engine.parameter_count,
        "flops_per_token": flops_per_token(engine.module, engine.spec.sequence_length),
    }


def check_platform(spec: RunSpec, setup: Setup, resumed: Checkpoint | None) -> list[str]:
    """Raises a UserError on all ranks, or returns what is to be recorded."""
    warnings: list[str] = []
    everyone = from_all_ranks(_deciding(spec, setup))
    for rank, theirs in enumerate(everyone):
        if not warnings and (differences := _differences(everyone[0], theirs)):
            way_on = "ask for nodes that are alike, with resources.constraint"
            warnings.append(other_platform(spec, f"rank 0 and rank {rank} differ ({differences})", way_on))
    # A run with `from` may begin anywhere, and a replay that is held to a record has a check of its own.
    if not resumed or resumed.step == spec.trajectory.start or spec.trajectory.followed():
        return warnings
    before = from_first_rank(None if dist.get_rank() else setup_of(resumed))
    if differences := from_first_rank(platform_differences(spec, before, setup)):
        what = f"step {resumed.step} was trained on another platform ({differences})"
        warnings.append(other_platform(spec, what, "go back to that one"))
    if spec.engine.determinism == "repeatable" and (differences := _differences(_layout(before), _layout(setup))):
        warnings.append(f"after step {resumed.step}, the run rounds differently than before ({differences})")
    return warnings


def platform_differences(spec: RunSpec, before: Setup, now: Setup) -> str:
    return _differences(_deciding(spec, before), _deciding(spec, now))


def _deciding(spec: RunSpec, setup: Setup) -> dict[str, Any]:
    """Of a setup, what decides the bits. NCCL and the driver do not, and neither does a package that is not used."""
    backends, engine = setup.get("backends", {}), spec.engine
    kernels = {key: backends.get(key) for key in ("attention", "optimizer", "loss")}
    uses_triton = backends.get("compile") or kernels["loss"] == "flash"
    used = {
        **dict.fromkeys(("torch", "transformers", "torchao", "cuda", "cublas", "cudnn"), True),
        **dict.fromkeys(("triton", "pytorch-triton"), uses_triton),
        "peft": engine.peft,
        "bitsandbytes": engine.model.quantization,
        "flash-attn": "flash" in kernels.values(),
        "flash-attn-3": kernels["attention"] == "flash3",
        "apex": kernels["optimizer"] == "apex",
    }
    hardware = {"hardware" if key == "name" else key: value for key, value in setup.get("hardware", {}).items()}
    return hardware | kernels | {name: version for name, version in setup.get("packages", {}).items() if used.get(name)}


def _layout(setup: Setup) -> dict[str, Any]:
    backends = setup.get("backends", {})
    return setup.get("layout", {}) | {key: backends.get(key) for key in ("micro_batch_size", "cpu_threads")}


def _differences(one: dict[str, Any], other: dict[str, Any]) -> str:
    """What only one of them has recorded is not compared."""
    known = [key for key in one if None not in (one[key], other.get(key))]
    return "; ".join(f"{key}: {one[key]} against {other[key]}" for key in known if one[key] != other[key])
