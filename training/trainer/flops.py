"""Model FLOPs and the hardware's peak, for model FLOP utilisation (MFU)."""

import time

import torch
from torch import nn

from training.devices.catalog import find_gpu
from training.model.config import count_experts
from training.model.structure import logical_size, output_layer_of

TRIAL_SIZES = (256, 512, 1024, 2048, 4096)
TRIAL_SECONDS = 0.002


def mfu_per_speed(flops_per_token: int, device: torch.device, dtype: torch.dtype, ranks: int) -> float | None:
    """The MFU of one token a second. A CPU has no peak that holds from one moment to the next."""
    return flops_per_token / (ranks * peak_flops(device, dtype)) if device.type == "cuda" else None


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The maker's figure where there is one. Otherwise the fastest of a few matrix products, as they run here."""
    if dtype.itemsize == 2 and (listed := listed_peak_flops(device)):
        return listed
    for size in TRIAL_SIZES:
        matrices = torch.ones(3, size, size, dtype=dtype, device=device)
        seconds = min(_time_product(*matrices) for _ in range(5))
        if seconds > TRIAL_SECONDS:
            break
    return 2 * size**3 / seconds


def _time_product(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> float:
    start = time.perf_counter()
    torch.mm(left, right, out=out)[0, 0].item()  # waits for the device
    return time.perf_counter() - start


def listed_peak_flops(device: torch.device) -> float | None:
    if device.type != "cuda":
        return None
    gpu = find_gpu(torch.cuda.get_device_name(device))
    return gpu.teraflops * 1e12 if gpu and gpu.teraflops else None


def flops_per_token(model: nn.Module, sequence_length: int, *, all_trained: bool = False) -> int:
    """PaLM's count: 6 per weight in a matrix product (4 if frozen), and 12 x blocks x width x length for attention."""
    config = getattr(model, "config", None)
    config = config.get_text_config() if config is not None and hasattr(config, "get_text_config") else config
    lookups = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    lookups.discard(id(getattr(output_layer_of(model), "weight", None)))
    total = 0
    for name, parameter in model.named_parameters():
        if parameter.ndim >= 2 and id(parameter) not in lookups:
            weights = logical_size(parameter)
            if parameter.ndim == 3 and ("experts" in name or len(parameter) == count_experts(config)):
                weights = weights // len(parameter) * getattr(config, "num_experts_per_tok", len(parameter))
            total += weights * (6 if parameter.requires_grad or all_trained else 4)
    if heads := getattr(config, "num_attention_heads", None):
        width = heads * (getattr(config, "head_dim", None) or getattr(config, "hidden_size", 0) // heads)
        total += 12 * getattr(config, "num_hidden_layers", 0) * width * sequence_length
    return total
