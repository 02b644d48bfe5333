"""Whether an elastic run should give up its allocation for a larger one."""

import bisect
import os
import time

from training.launch.sizes import sizes_of
from training.launch.slurm import own_job, sbatch, training_job
from training.launch.slurm.exclusion import excluding
from training.launch.slurm.gpu_model import GpuModel, asking_for
from training.store.attempts import Attempt
from training.store.bad_nodes import bad_nodes
from training.store.run.spec import RunSpec

# A start that Slurm expects within this time counts as now: its clock is not this node's.
NOW_SECONDS = 20
# A restart costs a start-up, and about as much again for the save and the way through the queue.
START_UPS_PER_RESTART = 2


class Regrowth:
    def __init__(self, spec: RunSpec, attempt: Attempt, nodes: int, model: GpuModel | None) -> None:
        self._spec, self._attempt, self._nodes, self._model = spec, attempt, nodes, model
        self._begun = self._looked = time.monotonic()
        self._start_up: float | None = None

    def is_due(self) -> bool:
        """To be called often. It asks Slurm once in `regrow_minutes`."""
        resources, now = self._spec.settings.resources, time.monotonic()
        if not resources.min_nodes or self._nodes == resources.nodes:
            return False
        if self._start_up is None and self._attempt.note("progress"):
            self._start_up = now - self._begun
        if self._start_up is None or now - self._looked < resources.regrow_minutes * 60:
            return False
        self._looked = now
        left = self._attempt.note("progress").get("eta_seconds") or 0
        sizes = sizes_of(self._spec)
        worthwhile = bisect.bisect(sizes, False, key=lambda size: pays(self._nodes, size, left, self._start_up or 0))
        return worthwhile < len(sizes) and self._are_free(sizes[worthwhile] - self._nodes)

    def _are_free(self, more: int) -> bool:
        request = asking_for(self._model, training_job.request(self._spec.settings.resources, [more]))
        request = excluding(request, [os.environ["SLURM_JOB_NODELIST"], *bad_nodes(self._spec.trajectory.lineage)])
        start = sbatch.dry_run(request | {"clusters": None}, own_job.submitters_environment())
        return isinstance(start, float) and start < time.time() + NOW_SECONDS


def pays(nodes: int, larger: int, seconds_left: float, start_up_seconds: float) -> bool:
    return seconds_left * (1 - nodes / larger) > START_UPS_PER_RESTART * start_up_seconds
