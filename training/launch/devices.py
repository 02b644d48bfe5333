"""Settles `resources.device` and `devices_per_node` before anything is submitted, without importing torch."""

import dataclasses
import importlib.util
import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

from training.errors import UserError
from training.launch.slurm import query
from training.settings.experiment import Experiment
from training.settings.resources import Resources


def settle_devices(experiment: Experiment, launcher: str, *, own_torch: bool = True, strict: bool = True) -> Experiment:
    """`own_torch` is false if jobs get their torch elsewhere. Without `strict`, devices that are not here pass."""
    runs = {
        name: run.model_copy(update={"resources": _settle(run.resources, launcher, own_torch, strict)})
        for name, run in experiment.runs.items()
    }
    return dataclasses.replace(experiment, runs=runs)


def _settle(resources: Resources, launcher: str, own_torch: bool, strict: bool) -> Resources:
    gpus = 0
    if resources.device != "cpu":
        gpus = _gpus_per_node(resources.partition) if launcher == "slurm" else _local_gpus()
    device = resources.device
    if device == "auto":
        device = "cuda" if gpus and (not own_torch or _torch_has_cuda()) else "cpu"
    per_node = resources.devices_per_node
    if per_node == "auto":
        per_node = max(gpus, 1) if device == "cuda" else 1
    settled = resources.model_copy(update={"device": device, "devices_per_node": per_node})
    if strict and launcher == "local" and device == "cuda" and settled.ranks > gpus:
        raise UserError(
            f"resources: {settled.ranks} rank(s) need a GPU each, and this machine has {gpus}; "
            "lower resources.devices_per_node or set resources.device: cpu"
        )
    return settled


@cache
def _gpus_per_node(partition: str | None) -> int:
    rows = [line.split() for line in query("sinfo", "--format=%P %G") or []]
    wanted = partition.split(",") if partition else None
    resources = [row[1] for row in rows if (row[0].rstrip("*") in wanted if wanted else row[0].endswith("*"))]
    return max((sum(map(int, re.findall(r"gpu(?::[^:,(]+)?:(\d+)", gres))) for gres in resources), default=0)


@cache
def _local_gpus() -> int:
    if not shutil.which("nvidia-smi"):
        return 0
    listed = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout
    count = sum(line.startswith("GPU") for line in listed.splitlines())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (
        count if visible is None else min(count, len([name for name in visible.split(",") if name not in ("", "-1")]))
    )


@cache
def _torch_has_cuda() -> bool:
    found = importlib.util.find_spec("torch")
    version = Path(found.origin).with_name("version.py").read_text() if found and found.origin else ""
    return bool(re.search(r"^cuda\b.*= ['\"]", version, re.MULTILINE))
