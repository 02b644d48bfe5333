"""Who trains which steps. Steps that several runs share get one owner, and the others wait for its checkpoint."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from training.plan.runs import PlannedRun
from training.store.retention import Claim
from training.store.run.spec import RunSpec
from training.store.trajectory import Trajectory

EraKey = tuple[Path, str, str]


@dataclass(eq=False)
class Leg:
    """The steps after `begin` of one spec: what one job trains."""

    run: PlannedRun
    spec: RunSpec
    """The run's own, or that of a part of it that has to be trained again."""
    begin: int
    trunk: "Leg | None" = None
    """The leg that commits step `begin`, if that is still to come."""
    branches: set[int] = field(default_factory=set)
    weights_at: set[int] = field(default_factory=set)

    @property
    def first(self) -> int:
        """The first step that it can commit. Step 0 is the initial weights."""
        return 0 if self.begin == 0 and not self.trunk else self.begin + 1


class Legs:
    def __init__(self, runs: dict[str, PlannedRun]) -> None:
        self.all: list[Leg] = []
        # Both by lineage and era, so that a thousand runs need not each be compared with all the others.
        self._trainers: dict[EraKey, list[tuple[Leg, int]]] = defaultdict(list)
        self._furthest: dict[EraKey, int] = defaultdict(lambda: -1)
        unfinished = [run for run in runs.values() if run.lacks_steps]
        for run in sorted(unfinished, key=lambda run: (-run.spec.goal, -run.spec.trajectory.steps)):
            self._add(run, run.spec)
        for leg in self.all:  # grows as it goes: a checkpoint that is gone must be trained again, and so may its origin
            origin = leg.spec.settings.origin
            if origin and lacks_origin(leg):
                trajectory, parent = leg.spec.ancestors[0], runs[origin.run]
                if origin.load == "weights" and (left := trajectory.final()) and left.has("weights"):
                    continue
                owner = self.owner(trajectory, trajectory.steps) or self._add(parent, part_of(parent.spec, trajectory))
                owner.branches.add(trajectory.steps)
        for run in runs.values():  # one that is to be trained later finds its share done
            if run.spec.pause_at is not None and not run.stored.is_trained:
                self._branch_off(run.spec.trajectory)

    def _branch_off(self, trajectory: Trajectory) -> tuple[int, Leg | None]:
        """The step that a trajectory is to begin at, and the leg that is going to save it, if none has yet."""
        begin = trajectory.resume_step()
        shared = max(min(era.last, self._furthest[_key(trajectory, era.digest)]) for era in trajectory.eras)
        if shared > begin and (trunk := self.owner(trajectory, shared)):
            trunk.branches.add(shared)
            return shared, trunk
        return begin, None

    def _add(self, run: PlannedRun, spec: RunSpec) -> Leg:
        trajectory = spec.trajectory.until(spec.goal)
        leg = Leg(run, spec, *self._branch_off(trajectory))
        if leg.begin == trajectory.steps and leg.trunk:
            return leg.trunk
        self.all.append(leg)
        for era in trajectory.eras:
            key = _key(trajectory, era.digest)
            self._furthest[key] = max(self._furthest[key], era.last)
            if era.last >= leg.first:
                self._trainers[key].append((leg, era.last))
        return leg

    def owner(self, trajectory: Trajectory, step: int) -> Leg | None:
        """The leg that is going to commit this step."""
        candidates = self._trainers.get(_key(trajectory, trajectory.digest(step)), [])
        return next((leg for leg, last in candidates if leg.first <= step <= last), None)

    def from_scratch(self, trajectory: Trajectory) -> Leg | None:
        """The leg that is going to begin this trajectory with the initial weights."""
        leg = self.owner(trajectory, trajectory.steps)
        while leg and leg.trunk:
            leg = leg.trunk
        return leg if leg and leg.first == 0 else None


def _key(trajectory: Trajectory, era: str) -> EraKey:
    """A run cannot count on steps from one that a rollback may take elsewhere."""
    return trajectory.lineage, trajectory.notes_key, era


def lacks_origin(leg: Leg) -> bool:
    if leg.spec.takes_over:
        return not (leg.spec.resumable_origin() or leg.spec.trajectory.resume_checkpoint())
    return not leg.run.store.holds(leg.spec.origin_model)


def part_of(spec: RunSpec, trajectory: Trajectory) -> RunSpec:
    """The run up to a step whose checkpoint is no longer kept, without its evaluations and its tracking."""
    claim = Claim(trajectory=trajectory, checkpoint=spec.claim.checkpoint, branches=[trajectory.steps])
    settings = spec.settings.model_copy(update={"tracking": spec.settings.tracking.model_copy(update={"wandb": None})})
    name = f"{spec.name}-{'again-' if trajectory.retrace else ''}to-{trajectory.steps}"
    whole = {"pause_at": None, "halved": None}
    return spec.model_copy(update={"name": name, "claim": claim, "settings": settings, "evaluation_keys": {}} | whole)
