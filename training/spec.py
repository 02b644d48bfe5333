"""One run with every name resolved to a path: all that a job needs, frozen when the job is planned."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from training.data.spec import DataSpec
from training.engine.spec import EngineSpec
from training.settings.run import Settings
from training.store.attempts import Job
from training.store.hashes import Stamp
from training.store.retention import Claim
from training.store.states import State
from training.store.trajectory import Trajectory

Split = Literal["validation", "test"]
WHOLE_MODEL = "whole-model"  # the export that a later stage starts from
EXPORT_SUMMARY = "samerun.json"  # in an export: its step and the digest of its weights


class RunSpec(BaseModel, frozen=True):
    name: str
    settings: Settings
    engine: EngineSpec
    data: DataSpec
    claim: Claim
    ancestors: list[Trajectory] = []
    """The runs that this one goes on from, nearest first, each up to the step at which it is left."""
    snapshots: list[int] = []
    """Steps whose weights are committed because this run or one that shares them waits for them."""
    evaluation_keys: dict[Split, str] = {}
    export_key: str
    check: Path
    read_in_place: dict[str, Stamp] = {}
    """The user's files that jobs read where they lie, as they were when they were hashed."""
    provenance: dict = {}
    code: Path
    """The snapshot of the source that jobs run from."""
    store: Path
    results: Path

    @classmethod
    def read(cls, path: Path) -> "RunSpec":
        return cls.model_validate_json(path.read_bytes())

    @property
    def trajectory(self) -> Trajectory:
        return self.claim.trajectory

    @property
    def job(self) -> Job:
        return Job.of(self.trajectory)

    @property
    def export(self) -> Path:
        return self.trajectory.final.results / self.export_key

    @property
    def origin_state(self) -> State | None:
        """The state that training begins with, if it takes over another run's optimizer."""
        origin = self.settings.origin
        return self.ancestors[0].final if origin and origin.load == "all" else None

    def divergence(self) -> State | None:
        """Where this run, or one that it depends on, ended with a non-finite loss."""
        return next(filter(None, (way.divergence() for way in (self.trajectory, *self.ancestors))), None)

    def checkpoint_steps(self) -> list[int]:
        checkpoint, way = self.settings.checkpoint, self.trajectory
        intervals = (checkpoint.every_steps, checkpoint.keep_every_steps)
        return sorted({way.steps}.union(*(multiples(every, way.start, way.steps) for every in intervals)))

    def evaluation_steps(self, split: Split) -> list[int]:
        if split not in self.evaluation_keys:
            return []
        evaluation, way = self.settings.evaluation, self.trajectory
        if split == "test":
            return [way.steps]
        at_start = [0] if evaluation.at_start and way.start == 0 else []
        return [*at_start, *multiples(evaluation.every_steps, way.start, way.steps), way.steps]

    def missing_evaluations(self) -> list[tuple[int, Split]]:
        return [
            (step, split)
            for split, key in self.evaluation_keys.items()
            for step in self.evaluation_steps(split)
            if not self.trajectory.state(step).result(key).exists()
        ]


def multiples(every: int | None, after: int, before: int) -> range:
    return range((after // every + 1) * every, before, every) if every else range(0)
