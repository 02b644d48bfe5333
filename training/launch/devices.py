"""Settles `resources.device`, `gpu` and `devices_per_node` before anything is submitted, without importing torch."""

import importlib.util
import re
from functools import cache
from pathlib import Path

from training.devices.catalog import find_gpu
from training.devices.local import local_gpus
from training.errors import UserError
from training.launch.private import without_secrets
from training.launch.slurm.partitions import nodes_for, sinfo_failure
from training.settings.experiment import Experiment
from training.settings.resources import Resources


def settle_devices(experiment: Experiment, launcher: str, *, own_torch: bool = True, strict: bool = True) -> Experiment:
    """`own_torch` is false if jobs get their torch elsewhere. Without `strict`, devices that are not here pass."""
    return experiment.with_each_run(
        lambda run: {"resources": without_secrets(_settle(run.resources, launcher, own_torch, strict))}
    )


def _settle(resources: Resources, launcher: str, own_torch: bool, strict: bool) -> Resources:
    gpus, kind = 0, None
    if resources.device != "cpu":
        gpus, kind = _gpus_of_a_node(resources, strict) if launcher == "slurm" else _gpus_here()
    own_torch &= not (launcher == "slurm" and resources.container)
    device = resources.device
    if device == "auto":
        device = "cuda" if gpus and (not own_torch or _torch_has_cuda()) else "cpu"
    per_node = resources.devices_per_node
    if per_node in ("auto", None) and (launcher, device, resources.nodes) == ("local", "cpu", 1):
        per_node = None
    elif per_node in ("auto", None):
        per_node = max(gpus, 1) if (per_node, device) == ("auto", "cuda") else 1
    gpu = kind if resources.gpu == "auto" and kind and device == "cuda" else resources.gpu
    settled = resources.model_copy(update={"device": device, "devices_per_node": per_node, "gpu": gpu})
    if strict and launcher == "local" and device == "cuda" and settled.ranks > gpus:
        raise UserError(
            f"resources: {settled.ranks} rank(s) need a GPU each, and this machine has {gpus}; "
            "lower resources.devices_per_node or set resources.device: cpu"
        )
    return settled


def _gpus_of_a_node(resources: Resources, strict: bool) -> tuple[int, str | None]:
    """How many, and the kind with the most memory: a run is refused only if it fits on no node of the partition."""
    request = {"partition": resources.partition} | resources.sbatch
    offers = nodes_for(request)
    if not offers and strict and "auto" in (resources.device, resources.devices_per_node):
        silence = sinfo_failure(request) or f"it lists no partition {resources.partition or 'as the default'}"
        raise UserError(
            f"resources: sinfo does not tell what GPUs there are ({silence}). Check resources.partition and try again, "
            "or set resources.device and resources.devices_per_node"
        )
    kinds = [find_gpu(kind) for nodes in offers for kind, _ in nodes.gpus_by_kind]
    largest = max(filter(None, kinds), key=lambda gpu: gpu.memory).name if kinds and all(kinds) else None
    return max((nodes.gpus for nodes in offers), default=0), largest


@cache
def _gpus_here() -> tuple[int, str | None]:
    gpus = local_gpus()
    smallest = min(gpus, key=lambda gpu: gpu.memory, default=None)
    if smallest is None or not smallest.memory:
        return len(gpus), None
    return len(gpus), smallest.name if find_gpu(smallest.name) else f"{smallest.memory >> 30}G"


def count_local_gpus() -> int:
    return _gpus_here()[0]


@cache
def _torch_has_cuda() -> bool:
    found = importlib.util.find_spec("torch")
    version = Path(found.origin).with_name("version.py").read_text() if found and found.origin else ""
    return bool(re.search(r"^cuda\b.*= ['\"]", version, re.MULTILINE))
