"""What the devices of a job can do."""

import importlib
import os
from dataclasses import dataclass, replace

import torch

from training.devices.local import host_memory, processor_name, usable_cores
from training.engine.between_ranks import from_all_ranks

# `amp_C` holds the kernels of NVIDIA's apex. PyPI's `apex` is an unrelated package.
GPU_LIBRARIES = {
    "apex": ("apex.optimizers", "amp_C"),
    "flash-attn": ("flash_attn", "flash_attn.losses.cross_entropy"),
    "flash-attn 3": ("flash_attn_interface",),
}
# Compute capabilities: how NVIDIA numbers its architectures.
AMPERE, ADA, HOPPER, BLACKWELL = (8, 0), (8, 9), (9, 0), (10, 0)


@dataclass(frozen=True)
class Hardware:
    name: str
    memory: int
    cores: int
    capability: tuple[int, int] | None = None
    """None for a CPU."""
    libraries: frozenset[str] = frozenset()
    """Those that are there, and faster on this device than torch's own kernels."""

    def is_at_least(self, architecture: tuple[int, int]) -> bool:
        return self.capability is not None and self.capability >= architecture


def common_hardware(device: torch.device, devices_per_node: int) -> Hardware:
    """What every rank has. All ranks must call."""
    found = from_all_ranks(own_hardware(device, devices_per_node))
    oldest = min(found, key=lambda hardware: hardware.capability or ())
    return replace(
        oldest,
        memory=min(hardware.memory for hardware in found),
        cores=min(hardware.cores for hardware in found),
        libraries=frozenset.intersection(*(hardware.libraries for hardware in found)),
    )


def own_hardware(device: torch.device, devices_per_node: int) -> Hardware:
    cores = max(1, min(usable_cores(), (os.cpu_count() or 1) // devices_per_node))
    if device.type != "cuda":
        has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
        suits_onednn = has_avx512 and "AMD" in processor_name() and torch.backends.mkldnn.is_available()
        return Hardware("CPU", host_memory(), cores, libraries=frozenset({"onednn"} if suits_onednn else ()))
    gpu = torch.cuda.get_device_properties(device)
    libraries = frozenset(name for name, modules in GPU_LIBRARIES.items() if all(map(_imports, modules)))
    return Hardware(gpu.name, gpu.total_memory, cores, (gpu.major, gpu.minor), libraries)


def _imports(module: str) -> bool:
    """A build for another torch or CUDA is installed, but fails here."""
    try:
        importlib.import_module(module)
    except (ImportError, OSError):
        return False
    return True
