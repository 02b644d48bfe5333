"""Settles every `auto` of the engine, once and alike on all ranks."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from training.engine.hardware import ADA, AMPERE, BLACKWELL, HOPPER, Hardware
from training.engine.micro_batch import choose_micro_batch_size
from training.errors import UserError, notify
from training.model.attention import has_short_window, supported_backends
from training.model.config import build_config, is_user_model
from training.settings.resolved import Backends, EngineSpec

WHOLE_STEP = 1 << 16  # more micro-batches than any step has
UNSTEADY = "gave other bits when it ran twice on the same numbers"

# Is given the field of `Backends`, a kernel and the precision. Says whether the kernel has repeated its bits.
Trial = Callable[[str, str, str], bool]


def resolve_backends(
    spec: EngineSpec, hardware: Hardware, stored: Backends | None, trial: Trial = lambda *_: True
) -> Backends:
    """`stored` is the answer of the run's first start on this kind of device: an `auto` keeps that value."""
    train, on_gpu = spec.train, hardware.capability is not None

    def settle(field: str, setting: Any, default: Any) -> Any:
        return setting if setting != "auto" else getattr(stored, field) if stored else default

    def choose(field: str, key: str, setting: str, obstacles: dict[str, str | None]) -> Any:
        """`obstacles` says for each backend, fastest first, why it cannot be used."""

        def works(name: str) -> bool:
            is_last_resort = name == list(obstacles)[-1]
            if not (obstacles[name] or is_last_resort or spec.determinism == "fast" or trial(field, name, precision)):
                obstacles[name] = UNSTEADY
                warn_once(f"{key}: {name} {UNSTEADY}, and is passed over")
            return not obstacles[name]

        if (wanted := settle(field, setting, None)) and works(wanted):
            return wanted
        best = next(filter(works, obstacles))
        if setting != "auto":
            raise UserError(f"{key}: {wanted} {obstacles[wanted]}. Set it to auto or {best}")
        if wanted:  # the check of the platform decides whether the run may go on
            warn_once(f"{key}: this run started with {wanted}, which {obstacles[wanted]}. The next best is {best}")
        return best

    gpu_precision = "bf16-mixed" if hardware.is_at_least(AMPERE) else "fp16-mixed"
    precision = settle("precision", train.precision, gpu_precision if on_gpu else "fp32")
    if train.fp8 and on_gpu and not hardware.is_at_least(ADA):
        raise UserError(f"train.fp8: the {hardware.name} has no fp8 arithmetic. Use an L40S, an H100 or a later GPU")
    attention = _attention_obstacles(spec, hardware, precision)
    suits_apex = spec.optimizer.name == "adamw" and precision != "bf16-true"
    optimizer = {
        "apex": _missing("apex", hardware) or _unless(suits_apex, "needs adamw on fp32 weights"),
        "torch": None,
    }
    loss = {"flash": _missing_flash(hardware), "chunked": None}
    cpu_kernels = "onednn" if "onednn" in hardware.libraries else "standard"
    compiles = not (spec.model.quantization or (spec.peft and spec.peft.method == "llama_adapter"))
    compiles &= not spec.sample.is_sampled  # its prompts are shared instead, which gives each pass another shape
    return Backends(
        precision=precision,
        attention=choose("attention", "model.attention", spec.model.attention, attention),
        optimizer=choose("optimizer", "optimizer.backend", spec.optimizer.backend, optimizer),
        loss=choose("loss", "train.loss_backend", train.loss_backend, loss),
        compile=settle("compile", train.compile, on_gpu and compiles),
        micro_batch_size=_micro_batch_size(spec, precision, hardware, stored),
        cpu_threads=_cpu_threads(spec, hardware, stored),
        cpu_kernels=settle("cpu_kernels", train.cpu_kernels, cpu_kernels),
        sum_group=settle("sum_group", train.sum_group, WHOLE_STEP),
    )


def cost_of_determinism(spec: EngineSpec, hardware: Hardware, chosen: Backends) -> str | None:
    """For the log: what `determinism: fast` would do differently on this GPU."""
    if spec.determinism == "fast" or hardware.capability is None:
        return None
    unbound = spec.model_copy(update={"train": spec.train.model_copy(update={"determinism": "fast"})})
    fast = resolve_backends(unbound, hardware, None)
    costs = {
        f"attention through {chosen.attention} instead of {fast.attention}": chosen.attention != fast.attention,
        "a deterministic backward pass of attention, reported to be up to half as fast": chosen.attention != "eager",
    }
    listed = "; ".join(cost for cost, applies in costs.items() if applies)
    return f"`determinism: {spec.determinism}` costs, beside `fast`: {listed}" if listed else None


def warn_once(message: str) -> None:
    if dist.get_rank() == 0:
        notify(f"warning: {message}")


def _attention_obstacles(spec: EngineSpec, hardware: Hardware, precision: str) -> dict[str, str | None]:
    """For each backend, fastest first, why it cannot be used."""
    config = None if is_user_model(spec) else build_config(spec)
    supported = supported_backends(config) if config else ["eager"]
    in_16_bits = _unless(precision != "fp32", "needs 16-bit precision")
    is_hopper = hardware.is_at_least(HOPPER) and not hardware.is_at_least(BLACKWELL)
    is_plain = not (spec.isolate_documents or (config and has_short_window(config, spec.sequence_length)))
    obstacles = {
        "flash3": _missing("flash-attn 3", hardware) or _unless(is_hopper, "needs an H100 or H200") or in_16_bits,
        "cudnn": _unless(hardware.is_at_least(HOPPER), "needs an H100 or a later GPU")
        or _unless(spec.determinism == "fast", "has no deterministic backward pass")
        or _unless(is_plain, "has no kernel for isolated documents or a sliding window")
        or in_16_bits,
        "flash": _missing_flash(hardware) or in_16_bits,
        "sdpa": None,
        "eager": None,
    }
    return {name: found or _unless(name in supported, "does not suit this model") for name, found in obstacles.items()}


def _missing_flash(hardware: Hardware) -> str | None:
    return _missing("flash-attn", hardware) or _unless(hardware.is_at_least(AMPERE), "needs an A100 or a later GPU")


def _missing(library: str, hardware: Hardware) -> str | None:
    return _unless(library in hardware.libraries, f"needs a GPU and {library} installed on every node")


def _unless(condition: bool, obstacle: str) -> str | None:
    return None if condition else obstacle


def _cpu_threads(spec: EngineSpec, hardware: Hardware, stored: Backends | None) -> int:
    if spec.train.cpu_threads != "auto":
        return spec.train.cpu_threads
    # The count decides the bits, so it stays even where the threads have to share a core.
    if stored and spec.determinism != "fast":
        return stored.cpu_threads
    return 1 if spec.exact else hardware.cores


def _micro_batch_size(spec: EngineSpec, precision: str, hardware: Hardware, stored: Backends | None) -> int:
    rows, ranks = spec.train.first_batch_size, dist.get_world_size()
    at_once = ranks // spec.train.context_parallel
    if spec.train.micro_batch_size != "auto":
        return spec.train.micro_batch_size
    if stored and rows % stored.micro_batch_size == 0 and (spec.exact or rows // stored.micro_batch_size >= at_once):
        return stored.micro_batch_size
    return choose_micro_batch_size(spec, precision, "cuda" if hardware.capability else "cpu", hardware.memory, ranks)
