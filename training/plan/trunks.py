"""Who trains which steps. Steps that several runs share get one owner, and the others wait for its state."""

from dataclasses import dataclass, field

from training.plan.runs import PlannedRun
from training.spec import WHOLE_MODEL, RunSpec
from training.store.retention import Claim
from training.store.trajectory import Trajectory


@dataclass(eq=False)
class Leg:
    """The steps after `begin` of one run: what one job trains."""

    run: PlannedRun
    begin: int
    trunk: "Leg | None" = None
    """The leg that commits step `begin`, if that is still to come."""
    branches: set[int] = field(default_factory=set)
    snapshots: set[int] = field(default_factory=set)

    @property
    def spec(self) -> RunSpec:
        return self.run.spec

    def covers(self, way: Trajectory, step: int) -> bool:
        mine = self.spec.trajectory
        first = self.begin if self.begin == 0 and not self.trunk else self.begin + 1  # step 0 is the initial weights
        return first <= step <= mine.steps and mine.state(step) == way.state(step)


class Legs:
    def __init__(self, runs: dict[str, PlannedRun]) -> None:
        self.all: list[Leg] = []
        unfinished = [run for run in runs.values() if not (_finished(run.spec) or run.spec.divergence())]
        for run in sorted(unfinished, key=lambda run: -run.spec.trajectory.steps):
            self._add(run)
        for leg in self.all:  # grows as it goes: a state that is gone must be trained again, and so may its origin
            origin = leg.spec.settings.origin
            if origin and lacks_origin(leg.spec):
                way = leg.spec.ancestors[0]
                if way.final.has("weights") and origin.load == "weights":
                    continue
                if owner := self.owner(way, way.steps) or self._add(_shortened(runs[origin.run], way)):
                    owner.branches.add(way.steps)

    def _add(self, run: PlannedRun) -> Leg | None:
        way = run.spec.trajectory
        leg = Leg(run, way.resume_step())
        shared = max((way.shared_steps(other.spec.trajectory) for other in self.all), default=-1)
        if shared > leg.begin and (trunk := self.owner(way, shared)):
            leg.begin, leg.trunk = shared, trunk
            trunk.branches.add(shared)
        if leg.begin == way.steps and leg.trunk:
            return leg.trunk
        self.all.append(leg)
        return leg

    def owner(self, way: Trajectory, step: int) -> Leg | None:
        """The leg that is going to commit this state."""
        return next(
            (leg for leg in self.all if leg.spec.trajectory.lineage == way.lineage and leg.covers(way, step)), None
        )


def _finished(spec: RunSpec) -> bool:
    return spec.trajectory.final.has("weights")


def lacks_origin(spec: RunSpec) -> bool:
    if spec.origin_state:
        return not (spec.origin_state.resumable or spec.trajectory.resume_state())
    return not (spec.ancestors[0].final.results / WHOLE_MODEL).exists()


def _shortened(run: PlannedRun, way: Trajectory) -> PlannedRun:
    """The run up to a step whose state is no longer kept, without its evaluations."""
    claim = Claim(trajectory=way, checkpoint=run.spec.claim.checkpoint, branches=[way.steps])
    changes = {"name": f"{run.spec.name}-to-{way.steps}", "claim": claim, "evaluation_keys": {}}
    return PlannedRun(run.spec.model_copy(update=changes), run.check, run.generation)
