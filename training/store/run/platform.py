"""What `on_platform_change` means for a run that meets other hardware or packages than it began on."""

from training.errors import UserError
from training.store.attempts import Attempt
from training.store.run.spec import RunSpec


def is_bound(spec: RunSpec) -> bool:
    return spec.settings.on_platform_change == "stop" and spec.engine.determinism != "fast"


def other_platform(spec: RunSpec, what: str, way_on: str) -> str:
    """Raises a UserError that names both ways on, or returns the warning to be recorded."""
    if is_bound(spec):
        raise UserError(
            f"{what}, so the bits would not be those of an undisturbed run. Either {way_on}, or set "
            "`on_platform_change: continue` to go on with other bits"
        )
    return f"{what}, so the bits are not those of an undisturbed run"


def last_trainer(spec: RunSpec) -> Attempt | None:
    """The attempt that trained the step which the run would go on from, or that it replays. None before any step."""
    followed = spec.trajectory.followed()
    checkpoint = followed.head if followed else spec.trajectory.resume_checkpoint()
    return Attempt.that_wrote(checkpoint) if checkpoint and checkpoint.step > spec.trajectory.start else None


def require_same_kind_of_device(spec: RunSpec) -> None:
    """That much is known before a job is queued."""
    before = attempt.note("setup").get("hardware", {}).get("device") if (attempt := last_trainer(spec)) else None
    if before not in (None, device := spec.settings.resources.device):
        what = f"resources.device: run {spec.name} began on {before} and would go on on {device}"
        other_platform(spec, what, f"set it to {before} (or change `seed` or `store`, for a run of its own)")
