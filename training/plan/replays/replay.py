"""One replay: where it begins, what it costs, what rules it out, and the spec of its job."""

from dataclasses import dataclass
from functools import cached_property
from itertools import count

from training.fingerprint import fingerprint
from training.plan.trunks import part_of
from training.store.attempts import Job, setup_of
from training.store.checkpoints import Checkpoint
from training.store.entries import is_whole
from training.store.refs import Ref
from training.store.retention import Claim, Retention
from training.store.run.inventory import Inventory
from training.store.run.spec import RunSpec
from training.store.trajectory import Retrace, Trajectory


@dataclass(frozen=True)
class Replay:
    run: Inventory
    first: int
    last: int
    """It passes through these steps, and all between."""

    @cached_property
    def base(self) -> Checkpoint | None:
        """The checkpoint that it begins with. None for the beginning of the run."""
        earlier = (each for each in reversed(self.run.checkpoints.values()) if each.step < self.first)
        return next((each for each in earlier if each.resumable), None)

    @property
    def begin(self) -> int:
        return self.base.step if self.base else self.run.spec.trajectory.start

    @property
    def end(self) -> int:
        return max(self.last, 1)  # step 0 comes before the first step, but a run has at least one

    @property
    def device_hours(self) -> float:
        """At the pace of the newest step that is on record."""
        record = next(filter(None, (each.record for each in reversed(self.run.chain.own.values()) if each.step)), None)
        seconds = record.device_seconds / (record.step - self.run.spec.trajectory.start) if record else 1
        return seconds * (self.end - self.begin) / 3600

    @property
    def is_within_budget(self) -> bool:
        return self.device_hours <= self.run.spec.settings.checkpoint.restore_hours

    def __str__(self) -> str:
        return f"a replay of steps {self.begin + 1:,} to {self.end:,}, about {self.device_hours:.2g} device-hours"

    def obstacle(self) -> str | None:
        """As far as that is known before a job starts."""
        spec = self.run.spec
        trained_on = setup_of(self.run.chain.holding(self.end)).get("hardware", {}).get("device")
        if trained_on not in (None, device := spec.settings.resources.device):
            return f"it was trained on {trained_on}, and resources.device is {device}, which would give other bits"
        if spec.takes_over:
            has_origin = bool(self.base or spec.resumable_origin())
        else:
            has_origin = not spec.ancestors or is_whole(spec.origin_model)
        return None if has_origin else "the step of the run that it goes on from is no longer kept"

    def trajectory(self, purpose: object) -> Trajectory | None:
        """That of an unfinished replay with this purpose, or a new one. None if one on these ranks has forked."""
        spec, chain = self.run.spec, self.run.chain
        follows = chain.holding(self.end).name if spec.engine.exact else None
        resources = spec.settings.resources
        # Outside `exact`, whether the bits come out the same depends on where it begins, and on the ranks.
        gist = fingerprint(purpose, follows, spec.settings.on_platform_change)[:8] if follows else self.begin
        for number in count(1):
            tag = f"{gist}-{resources.ranks}{resources.device}-{number}"
            retrace = Retrace(tag=tag, base=self.base.name if self.base else None, follows=follows)
            trajectory = spec.trajectory.until(self.end).model_copy(update={"retrace": retrace})
            if Ref.read(trajectory.ref_file) is None or Job.of(trajectory).refusal.exists():
                return trajectory
            reached = trajectory.final()
            if reached is None and trajectory.resume_step() < max(self.first, 1):
                return trajectory
            if reached and reached != chain.own.get(self.end, reached):
                break
        return None

    def spec_on(self, trajectory: Trajectory, *, keeps_optimizer: bool) -> RunSpec:
        """It commits wherever the run has, so that it can put back what those checkpoints have lost."""
        records = [step for step in self.run.chain.own if self.begin < step <= self.end]
        claim = Claim(trajectory=trajectory, checkpoint=Retention(keep_last=1, final_optimizer=keeps_optimizer))
        claim.branches.extend([trajectory.steps] * keeps_optimizer)
        return part_of(self.run.spec, trajectory).model_copy(update={"records_at": records, "claim": claim})
