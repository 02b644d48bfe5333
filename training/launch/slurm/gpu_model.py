"""Keeps a run on the model of GPU that it began on, where a partition has several. Each rounds in its own way."""

import os
import re
from typing import NamedTuple

from training.devices.catalog import find_gpu
from training.launch.slurm.commands import insist, rows
from training.launch.slurm.partitions import gpus_by_kind, nodes_for
from training.launch.slurm.sbatch import Request
from training.store.run.platform import is_bound, last_trainer
from training.store.run.spec import RunSpec

NOTE = "gpu-model"


class GpuModel(NamedTuple):
    """As a site names it: in the type of a GRES (`gpu:a100:8`), in features of the node, or in both."""

    kind: str
    features: str


def begun_on(spec: RunSpec) -> GpuModel | None:
    noted = attempt.note(NOTE) if is_bound(spec) and (attempt := last_trainer(spec)) else None
    return GpuModel(noted["kind"], noted["features"]) if noted else None


def of_this_job(request: Request) -> list[GpuModel]:
    """The first node's comes first. Empty without GPUs, or if Slurm does not tell."""
    if "gpu" not in (request.get("gres") or ""):
        return []
    details = insist("scontrol", "--details", "show", "job", os.environ["SLURM_JOB_ID"]).stdout
    kinds = [kind for gres in re.findall(r"CPU_IDs=.* GRES=(\S+)", details) for kind, _ in gpus_by_kind(gres)]
    nodes = insist("sinfo", "--all", "--Node", f"--nodes={os.environ['SLURM_JOB_NODELIST']}", "-h", "--format=%N|%f")
    features = [_naming_gpus(listed) for _, listed in rows(nodes, 2)]
    return [GpuModel(kind, named) for kind in dict.fromkeys(kinds) for named in dict.fromkeys(features)]


def asking_for(model: GpuModel | None, request: Request) -> Request:
    """Unchanged where the partition has no other model, or none of this name. The trainer checks what it gets."""
    offers = nodes_for(request) if model else []
    offered = {GpuModel(kind, _naming_gpus(nodes.features)) for nodes in offers for kind, _ in nodes.gpus_by_kind}
    if not model or not offered > {model}:
        return request
    changes = {}
    if model.kind and request.get("gres"):
        changes["gres"] = re.sub(r"\bgpu:(?=\d+(,|$))", f"gpu:{model.kind}:", request["gres"])
    if model.features and model.features not in (own := request.get("constraint") or "").split("&"):
        changes["constraint"] = f"({own})&{model.features}" if own else model.features
    return request | changes


def _naming_gpus(features: str) -> str:
    return "&".join(sorted(filter(find_gpu, features.split(","))))
