"""A run's objective, measured in one process."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from training.data.batches.references import References
from training.data.batches.samples import MicroBatch
from training.evaluation.unsharded.model import load_model
from training.model.build import build_model, embedding_rows
from training.model.inputs import idle_inputs, to_device
from training.model.objectives import Objective, build_objective
from training.model.on_disk import large_tensors_on_disk
from training.model.structure import saved_weights
from training.model.teacher import teacher_precision, teacher_spec
from training.model.with_loss import ModelWithLoss
from training.settings.resolved import EngineSpec
from training.store.hashes import Stamp, require_unchanged


class Scorer:
    """Holds what the objective needs beside the model: the teacher, or the references of pairs."""

    def __init__(
        self, spec: EngineSpec, devices: Sequence[torch.device], precision: str, scratch: Path | None = None
    ) -> None:
        self._spec, self._devices, self._precision, self._scratch = spec, devices, precision, scratch
        self._teacher = self._untrained(teacher_spec(spec), teacher_precision(precision)) if spec.teacher else None
        self._references: References | None = None

    def provide_references(self, folder: Path, pairs: Iterable[MicroBatch], stamps: dict[str, Stamp]) -> None:
        self._references, start = References(folder), None
        for pair in self._references.missing(pairs):
            if start is None:
                start = self._untrained(self._spec, self._precision)
                require_unchanged(stamps)
            self._references.add(pair, start.row_log_probs(to_device(pair, self._devices[0])))
        self._references.save()

    def sums_of(self, model: Any) -> Callable[..., dict[str, float]]:
        """For a model from `load_model`: the function that gives a micro-batch's sums."""
        device = self._devices[0]
        root = self._with_loss(model, build_objective(self._spec, embedding_rows(self._spec, model)))

        @torch.no_grad()
        def sums(batch: MicroBatch | None, by_token: list[float] | None = None) -> dict[str, float]:
            if batch and self._references:
                batch = self._references.attach(batch)
            inputs = to_device(batch, device) if batch else idle_inputs(device)
            values = root.score(inputs, 1.0, self._teacher.head(inputs) if self._teacher else None, by_token)[1]
            return dict(zip(root.names, values.tolist(), strict=True))

        return sums

    def _untrained(self, spec: EngineSpec, stored_precision: str) -> ModelWithLoss:
        with large_tensors_on_disk(self._scratch):
            weights = saved_weights(build_model(spec, stored_precision, device=self._devices[0]))
        return self._with_loss(load_model(spec, weights, self._devices, self._precision, self._scratch))

    def _with_loss(self, model: Any, objective: Objective | None = None) -> ModelWithLoss:
        root = ModelWithLoss(model, objective)
        root.fuse_head(self._devices[0])
        return root
