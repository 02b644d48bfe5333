"""The replays that an experiment's results need: for lost files, and for what the settings have asked since."""

from collections import defaultdict
from typing import NamedTuple

from training.plan.replays.replay import Replay
from training.plan.runs import PlannedRun
from training.plan.trunks import Leg
from training.store.attempts import Job
from training.store.checkpoints import Checkpoint
from training.store.run.inventory import Inventory
from training.store.run.tables import unprobed_steps


class Need(NamedTuple):
    """Runs that share a step have the same needs of it, and one replay serves them all."""

    step: int
    holder: Checkpoint
    what: str
    """WEIGHTS, TABLES, or a probe's name."""
    version: str = ""


WEIGHTS, TABLES = "the weights", "the tables"


class Replays:
    def __init__(self, runs: list[PlannedRun]) -> None:
        self.legs: list[Leg] = []
        self._bringing: dict[Need, Leg] = {}
        self._awaited: dict[str, dict[Need, Leg]] = {}
        for run in runs:
            if run.stored.chain.head and run.spec.pause_at is None:
                self._add(run)

    def of_run(self, name: str) -> list[Leg]:
        return list(dict.fromkeys(self._awaited.get(name, {}).values()))

    def with_weights(self, name: str) -> dict[int, Leg]:
        """By step, the replay that is going to give the run those weights."""
        return {need.step: leg for need, leg in self._awaited.get(name, {}).items() if need.what == WEIGHTS}

    def _add(self, run: PlannedRun) -> None:
        lost, asked = _lost(run.stored), _asked(run)
        if own := [need for need in dict.fromkeys(lost + asked) if need not in self._bringing]:
            is_planned = self._plan(run, own, has_lost=bool(lost))
            if not is_planned and set(own) - set(lost) and (own := [need for need in own if need in lost]):
                self._plan(run, own, has_lost=True)
        self._awaited[run.spec.name] = {need: self._bringing[need] for need in lost + asked if need in self._bringing}

    def _plan(self, run: PlannedRun, needs: list[Need], *, has_lost: bool) -> bool:
        """Where it cannot, the run's notices say why."""
        spec, steps = run.spec, [need.step for need in needs]
        replay = Replay(run.stored, min(steps), max(steps))
        loss = f"files of steps {replay.begin + 1} to {replay.end} are needed and no longer in the store"
        what = f"run {spec.name}: {loss if has_lost else 'steps that are not kept lack a measurement'}"
        trajectory = replay.trajectory([spec.claim.awaited, {name: spec.probe_version(name) for name in spec.probes}])
        if obstacle := replay.obstacle():
            run.notices.append(f"{what}, and cannot be trained again, since {obstacle}")
        elif not replay.is_within_budget:
            run.notices.append(f"{what}. For {replay}, set checkpoint.restore_hours above {replay.device_hours:.3g}")
        elif trajectory is None:
            run.notices.append(
                f"{what}. Trained again on {spec.settings.resources.ranks} rank(s), they gave other bits"
            )
        elif (refusal := Job.of(trajectory).refusal).exists():
            run.notices.append(
                f"{what}. A replay was given up, since {refusal.read_text()}. To try again, delete {refusal}"
            )
        else:
            run.notices.append(f"{what}; making {replay}")
            leg = Leg(run, replay.spec_on(trajectory, keeps_optimizer=has_lost), replay.begin)
            probe_steps = defaultdict(list)
            for need in needs:
                if need.what == WEIGHTS:
                    leg.weights_at.add(need.step)
                elif need.what != TABLES:
                    probe_steps[need.what].append(need.step)
            leg.spec = leg.spec.model_copy(update={"probe_steps": dict(probe_steps)})
            self.legs.append(leg)
            self._bringing |= dict.fromkeys(needs, leg)
            return True
        return False


def _lost(run: Inventory) -> list[Need]:
    """What a finished run has had, or cannot do without."""
    if not run.is_trained:
        return []
    steps = {step for step, _ in run.lost_evaluations}
    steps |= {step for step, _ in run.gaps if step == run.spec.trajectory.steps}
    if not run.is_exported and run.step_to_export is not None:
        steps.add(run.step_to_export)
    weights = [step for step in sorted(steps) if step in run.checkpoints and not run.kept(step)]
    tables = [each for _, each in run.lost_stretches if run.chain.own.get(each.step) == each]
    needs = [Need(step, run.chain.holding(step), WEIGHTS) for step in weights]
    return needs + [Need(each.step, each, TABLES) for each in tables]


def _asked(run: PlannedRun) -> list[Need]:
    """Only under `exact` is a step that is trained again sure to be the same step."""
    stored, spec = run.stored, run.spec
    if not spec.engine.exact:
        return []
    wanted = [(step, WEIGHTS, "") for step, _ in stored.gaps]
    for name, steps in unprobed_steps(stored).items():
        wanted += [(step, name, spec.probe_version(name)) for step in steps]
    # The later ones are about to be trained anyway.
    last = spec.trajectory.resume_step() if wanted and run.lacks_steps else stored.last_step
    is_passed = last > spec.trajectory.start
    return [Need(step, stored.chain.holding(step), *rest) for step, *rest in wanted if is_passed and step <= last]
