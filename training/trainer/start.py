"""From a fresh process to a trainer that stands at the newest sound checkpoint."""

import importlib.metadata
import os
import platform
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from training.engine.backends import resolve_backends, warn_once
from training.engine.engine import Engine
from training.engine.messages import from_first_rank
from training.errors import UserError, notify
from training.spec import RunSpec
from training.store.attempts import Attempt
from training.store.files import write_json
from training.store.hashes import require_unchanged
from training.store.states import State
from training.trainer.reading import DamagedState, backends_file, damaged_files, load_state, stored_backends
from training.trainer.trainer import Trainer
from training.trainer.watch import START_UP_SECONDS, Watch

PACKAGES = ("samerun", "torch", "transformers", "tokenizers", "numpy", "peft", "bitsandbytes", "flash-attn", "apex")


def join_ranks(spec: RunSpec, rendezvous: str) -> torch.device:
    device = torch.device("cpu")
    if spec.settings.resources.device == "cuda":
        if not torch.cuda.is_available():
            raise UserError("resources.device: the job was given GPUs, but torch sees none; is it a CUDA build?")
        # Some sites show a task only its own GPU.
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    patience = max(spec.settings.resources.hang_minutes * 60, START_UP_SECONDS)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
        init_method=rendezvous,
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=timedelta(seconds=2 * patience),  # the watch reports a hang first, and better
    )
    return device


def agree_on_attempt(spec: RunSpec) -> Attempt:
    if dist.get_rank():
        return from_first_rank(None)
    spec.job.stop_request.unlink(missing_ok=True)
    return from_first_rank(
        spec.job.begin_attempt(str(os.getpid()), dist.get_world_size(), spec.trajectory.resume_step())
    )


def start_trainer(spec: RunSpec, attempt: Attempt, device: torch.device, watch: Watch) -> Trainer:
    leads = dist.get_rank() == 0
    if leads:
        require_unchanged(spec.read_in_place)
    resumed, warnings = _newest_sound_state(spec)
    engine = build_engine(spec, device, resumed)
    if leads:
        if not backends_file(spec).exists():
            write_json(backends_file(spec), engine.backends.model_dump())
        setup = _describe(engine) | {"step": resumed.step if resumed else 0, "warnings": warnings}
        attempt.write_note("setup", **setup, code=spec.provenance["fingerprints"]["code"], git=spec.provenance["git"])
        notify(f"{spec.name}: from step {setup['step']} on {dist.get_world_size()} rank(s) with {setup['backends']}")
    return Trainer(spec, attempt, engine, watch, resumed)


def build_engine(spec: RunSpec, device: torch.device, state: State | None) -> Engine:
    backends = resolve_backends(spec.engine, device, from_first_rank(stored_backends(spec)))
    engine = Engine(spec.engine, backends, device, resuming=state is not None)
    if state:
        load_state(engine, state)
    return engine


def _newest_sound_state(spec: RunSpec) -> tuple[State | None, list[str]]:
    warnings: list[str] = []
    leads = dist.get_rank() == 0
    while state := from_first_rank((spec.trajectory.resume_state() or spec.origin_state) if leads else None):
        if not from_first_rank(state.resumable):
            raise UserError(f"from: step {state.step} of the other run is no longer kept; run the same command again")
        if not (damaged := damaged_files(state)):
            break
        warnings.append(str(DamagedState(state, damaged)))
        warn_once(warnings[-1])
        if leads:
            state.discard(damaged)
    return state, warnings


def _describe(engine: Engine) -> dict[str, Any]:
    packages = {"python": platform.python_version()}
    for name in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            packages[name] = importlib.metadata.version(name)
    name = torch.cuda.get_device_name(engine.device) if engine.device.type == "cuda" else _processor()
    return {
        "backends": engine.backends.model_dump(),
        "packages": packages,
        "hardware": {"device": engine.device.type, "name": name},
        "parameters": engine.parameter_count,
        "flops_per_token": engine.flops_per_token,
    }


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    model = next(
        (line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine()
    )
    return f"{model} ({torch.backends.cpu.get_cpu_capability()})"
