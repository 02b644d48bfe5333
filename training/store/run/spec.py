"""One run with every name resolved to a path: all that a job needs, frozen when the job is planned."""

from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from training.errors import UserError
from training.fingerprint import fingerprint
from training.settings.resolved import DataSpec, EngineSpec
from training.settings.run import Settings
from training.store.attempts import Job
from training.store.checkpoints import Checkpoint
from training.store.entries import is_whole
from training.store.evaluation_history import Covered
from training.store.files import read_checked_json
from training.store.hashes import Stamp
from training.store.retention import Claim
from training.store.trajectory import Trajectory

Split = Literal["validation", "test"]
WHOLE_MODEL = "whole-model"  # the export that a run with `load: weights` starts from
EXPORT_SUMMARY = "samerun.json"  # in an export: its step and the digest of its weights


class RunSpec(BaseModel, frozen=True):
    name: str
    settings: Settings
    engine: EngineSpec
    data: DataSpec
    claim: Claim
    """Its trajectory, and which checkpoints it wants kept."""
    ancestors: list[Trajectory] = []
    """The runs that this one goes on from, nearest first, each up to the step at which it is left."""
    weights_at: list[int] = Field(default=[], validation_alias=AliasChoices("weights_at", "snapshots"))
    """Steps whose weights are committed because this run or one that shares them waits for them."""
    records_at: list[int] = []
    """Steps that are committed without any tensors."""
    pause_at: int | None = None
    """A step before the last at which its job saves and ends, such as the one at which a halving compares it."""
    cores: int = 1
    """Its share of this machine's cores, if it is to fill them with ranks."""
    halved: str | None = None
    """Why it does not go on, if a halving has left it behind."""
    compared_by: dict[int, float] = {}
    """By step, its loss in a halving that went by other documents than its own evaluation."""
    evaluation_keys: dict[Split, str] = {}
    earlier_evaluation_keys: dict[str, dict[Split, str]] = {}
    """By the name of other evaluation code, newest first: the keys that it gave the same evaluations."""
    validations: dict[str, Covered] = {}
    """By key, the sources of its validation, and of those that it may have had before."""
    faults: list[str] | None = None
    """The corrections in `migrations/faults.py` that concern it. None in a spec that does not record them."""
    export_key: str
    check: Path
    references: Path | None = None
    """For preference pairs: the entry with the log-probabilities that the starting model gives them."""
    read_in_place: dict[str, Stamp] = {}
    """The user's files that jobs read where they lie, as they were when they were hashed."""
    task_files: dict[str, Stamp] = {}
    """The same for those that only evaluations read."""
    probes: dict[str, str] = {}
    """By name, each probe's function within the snapshot."""
    probe_steps: dict[str, list[int]] = {}
    """For a replay under `exact`: the steps at which each probe has no value yet."""
    provenance: dict = {}
    code: Path
    """The snapshot of the source that jobs run from."""
    store: Path
    results: Path
    experiment: str | None = None
    """Its id in the store."""

    @classmethod
    def read(cls, path: Path) -> "RunSpec":
        return cls.model_validate_json(path.read_bytes()).current()

    @classmethod
    def read_if_sound(cls, path: Path) -> "RunSpec | None":
        """For looking at a run that an earlier call planned, perhaps with another version of samerun."""
        try:
            return cls.model_validate_json(path.read_bytes(), extra="ignore").current()
        except (FileNotFoundError, ValidationError):
            return None

    def on(self, trajectory: Trajectory) -> "RunSpec":
        return self if trajectory is self.trajectory else self.model_copy(update={"claim": self.claim.on(trajectory)})

    def with_branches(self, steps: set[int]) -> "RunSpec":
        """The run, which also keeps these steps to go on from."""
        claim = self.claim.model_copy(update={"branches": sorted(steps.union(self.claim.branches))})
        return self.model_copy(update={"claim": claim})

    def current(self) -> "RunSpec":
        """The run after the rollbacks that have been noted since, its own and those of the runs it goes on from."""
        spec, ancestors = self.on(self.trajectory.current()), [trajectory.current() for trajectory in self.ancestors]
        return spec if ancestors == self.ancestors else spec.model_copy(update={"ancestors": ancestors})

    @property
    def trajectory(self) -> Trajectory:
        return self.claim.trajectory

    def checked(self) -> dict[str, Any]:
        """What the check has found. Empty until it has run."""
        return read_checked_json(self.check / "check.json") or {}

    def require_tokens(self, sources: list[str] | None = None) -> None:
        if not all(map(is_whole, self.data.entries(sources))):
            raise UserError(f"the tokens of run {self.name} are not in the store; run `samerun prepare`")

    def step_or_first(self, step: int | None) -> int:
        first, last = self.trajectory.start + 1, self.trajectory.steps
        if not (step is None or first <= step <= last):
            raise UserError(f"run {self.name} has steps {first} to {last}, not {step}")
        return first if step is None else int(step)

    @property
    def origin_model(self) -> Path:
        """Under `from` with `load: weights`: the other run's whole model, which this one starts from."""
        assert self.engine.pretrained
        return Path(self.engine.pretrained)

    @property
    def token_files(self) -> dict[str, Stamp]:
        """Of `read_in_place`, those that training goes on reading after its start."""
        return {path: self.read_in_place[path] for path in self.data.token_files}

    @property
    def goal(self) -> int:
        """The step that it is to be trained to for now."""
        return self.trajectory.steps if self.pause_at is None else self.pause_at

    @property
    def job(self) -> Job:
        return Job.of(self.trajectory)

    @property
    def takes_over(self) -> bool:
        """Whether training begins with another run's optimizer, step and positions in the data."""
        return self.settings.origin is not None and self.settings.origin.load == "all"

    def origin_checkpoint(self) -> Checkpoint | None:
        """The one that it has begun with or, before that, would begin with."""
        if not self.takes_over:
            return None
        begun = (each for each in self.trajectory.chain().checkpoints if each.step == self.trajectory.start)
        return next(begun, None) or self.resumable_origin() or self.ancestors[0].final()

    def resumable_origin(self) -> Checkpoint | None:
        found = self.ancestors[0].resume_checkpoint() if self.takes_over else None
        return found if found and found.step == self.trajectory.start else None

    def divergence(self) -> Checkpoint | None:
        """Where this run, or one that it depends on, ended with a non-finite loss."""
        return next(filter(None, (trajectory.divergence() for trajectory in (self.trajectory, *self.ancestors))), None)

    @property
    def audit_every_steps(self) -> int | None:
        """A replay needs no audits, since each of its steps is compared with the record."""
        audit, resources = self.settings.audit, self.settings.resources
        if audit is None or self.trajectory.retrace or not self.engine.exact:
            return None
        return audit.interval(gpus=resources.ranks if resources.device == "cuda" else 0)

    def probe_version(self, name: str) -> str:
        """A fingerprint of its code, which the snapshot has in the name of its folder."""
        return fingerprint(self.probes[name].rpartition("/user/")[2])

    def probe_failure(self, name: str) -> Path:
        """Exists once this version of the probe has failed, after which no replay is made for it."""
        return self.trajectory.lineage / "failed-probes" / self.probe_version(name)

    def checkpoint_steps(self) -> list[int]:
        checkpoint, trajectory = self.settings.checkpoint, self.trajectory
        intervals = (checkpoint.every_steps, checkpoint.keep_every_steps)
        between = {step for every in intervals for step in multiples(every, trajectory.start, trajectory.steps)}
        return sorted({*between, trajectory.steps})

    def weight_steps(self) -> list[int]:
        """After going back, steps come again for which the plan had a result already, or another run's job."""
        may_come_again = self.trajectory.rollbacks or self.audit_every_steps
        if may_come_again and (self.claim.checkpoint.keep_best or not self.settings.evaluation.inline):
            return [*self.weights_at, *(step for steps in self.claim.awaited.values() for step in steps)]
        return list(self.weights_at)

    def evaluation_steps(self, split: Split) -> list[int]:
        if split not in self.evaluation_keys:
            return []
        evaluation, trajectory = self.settings.evaluation, self.trajectory
        if split == "test":
            return [trajectory.steps]
        at_start = [0] if evaluation.at_start and trajectory.start == 0 else []
        between = {*multiples(evaluation.every_steps, trajectory.start, trajectory.steps), *self.halving_steps()}
        return [*at_start, *sorted(between), trajectory.steps]

    def halving_steps(self) -> list[int]:
        halving, trajectory = self.settings.halving, self.trajectory
        return [step for step in halving.at_steps if trajectory.start < step < trajectory.steps] if halving else []


def whole_model(trajectory: Trajectory, *, is_merged_anew: bool) -> Path:
    """Named by the step alone, since a plan has to name it before the bits are known."""
    name = f"{WHOLE_MODEL}-untied" if is_merged_anew else WHOLE_MODEL  # beside a wrong one, which a kept run needs
    return trajectory.lineage / "results" / trajectory.planned_name(trajectory.steps) / name


def multiples(every: int | None, after: int, before: int) -> range:
    return range((after // every + 1) * every, before, every) if every else range(0)
