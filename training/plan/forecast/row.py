"""A run's row in `samerun plan`."""

from pathlib import Path
from typing import Any

import torch

from training.data.batches.sizes import last_step, sequences_between
from training.devices.catalog import KNOWN_GPUS
from training.engine.hardware import Hardware, own_hardware
from training.errors import naming_run
from training.fingerprint import fingerprint
from training.plan.forecast.sketch import sketch_engine
from training.plan.plan import Plan, Planner
from training.settings.resources import Resources
from training.store.attempts import setup_of
from training.trainer.preflight.model import describe_model
from training.trainer.rehearsal.fit import Placement, hardware_of


class Forecaster:
    def __init__(self, planner: Planner, plan: Plan, mfu: float, scratch: Path) -> None:
        self._planner, self._plan, self._mfu, self._scratch = planner, plan, mfu, scratch
        self._models: dict[str, dict[str, int]] = {}

    def forecast(self, name: str) -> dict[str, Any]:
        """A figure that cannot be known yet is None, and `notes` says why."""
        settings, notes = self._planner.experiment.runs[name], []
        resources = settings.resources
        with naming_run(name):
            nodes = min(settings.busy_sizes(), default=resources.nodes)  # where an elastic run needs the most memory
            placement = Placement(
                sketch_engine(settings, self._planner.store, self._scratch), _hardware(resources), nodes
            )
            model, need = self._model(placement), placement.need()
        span = self._span(name, model)
        if span is None:
            notes.append("A length in epochs is known once `samerun prepare` has counted the data.")
        if not need.rehearsed:
            notes.append("The memory of a quantized model, or one that branches on its values, is a rough estimate.")
        tokens = span and sequences_between(settings.train, *span) * settings.data.sequence_length
        flops = tokens and tokens * model["flops_per_token"]
        is_known = resources.device == "cpu" or resources.known_gpu
        fits = need.fits(placement.hardware.memory) if is_known else None
        if not is_known:
            notes.append("To learn what fits, name the GPU: `--gpu H100`, or resources.gpu.")
        hours, basis = self._device_hours(name, flops)
        return {
            "run": name,
            **{key: model[key] for key in ("parameters", "non_embedding_parameters")},
            "tokens": tokens,
            "flops": flops,
            "devices": f"{placement.ranks} x {placement.hardware.name if is_known else 'GPU'}",
            "micro_batch_size": need.micro_batch_size,
            "memory_bytes": need.bytes,
            "fits": fits,
            "advice": placement.verdict() if fits is False else None,
            "device_hours": hours,
            "checkpoint_bytes": model["checkpoint_bytes"],
            "notes": [*notes, basis],
        }

    def _model(self, placement: Placement) -> dict[str, int]:
        spec = placement.spec
        key = fingerprint(spec.model_dump(mode="json", exclude={"seed": True, "optimizer": {"lr"}}))  # type: ignore[arg-type]
        if key not in self._models:
            self._models[key] = describe_model(spec)
        return self._models[key]

    def _span(self, name: str, model: dict[str, int]) -> tuple[int, int] | None:
        """The step that the run starts from, and its last."""
        if name in self._plan.runs:
            trajectory = self._plan.runs[name].spec.trajectory
            return trajectory.start, trajectory.steps
        settings, start = self._planner.experiment.runs[name], 0
        if settings.origin and settings.origin.load == "all":
            start = settings.origin.step or (self._span(settings.origin.run, model) or (0, -1))[1]
        return None if settings.train.epochs or start < 0 else (start, last_step(settings, start, None, model))

    def _device_hours(self, name: str, flops: int | None) -> tuple[float | None, str]:
        """Of the whole run, and what they rest on."""
        resources = self._planner.experiment.runs[name].resources
        newest = self._plan.runs[name].stored.chain.head if name in self._plan.runs else None
        if newest and (record := newest.record):
            trajectory = self._plan.runs[name].spec.trajectory
            if newest.step > trajectory.start and resources.is_like(setup_of(newest).get("hardware", {})):
                share_done = (newest.step - trajectory.start) / (trajectory.steps - trajectory.start)
                hours = record.device_seconds / 3600 / share_done
                return hours, "The device-hours of a run that has started follow from its measured speed."
        if flops and (gpu := resources.known_gpu) and gpu.teraflops:
            hours = flops / (self._mfu * gpu.teraflops * 1e12) / 3600
            return hours, f"Device-hours assume {self._mfu:.0%} MFU (--mfu) until a run has started."
        return None, "Device-hours need a length and a known GPU (--gpu H100), or a run that has started."


def _hardware(resources: Resources) -> Hardware:
    if resources.device == "cuda":
        return hardware_of(resources.known_gpu or KNOWN_GPUS[0])
    per_node = resources.ranks_per_node
    here = own_hardware(torch.device("cpu"), per_node)
    memory = resources.memory_mb << 20 if resources.memory_mb else here.memory
    return Hardware("CPU", memory // per_node, here.cores)
