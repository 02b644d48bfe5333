"""Any step of a run, for `samerun export` and for notebooks: the kept checkpoint, or else one from a replay."""

import time
import uuid
from collections.abc import Callable

from filelock import FileLock

from training.devices.local import usable_cores
from training.errors import UserError, naming_run, notify
from training.fingerprint import fingerprint
from training.launch import jobs
from training.launch.devices import count_local_gpus
from training.launch.waiting import Waiter
from training.plan.plan import Planner
from training.plan.replays.replay import Replay
from training.store.attempts import Job
from training.store.checkpoints import Checkpoint
from training.store.files import write_text
from training.store.retention import prune, read_claims
from training.store.run.inventory import Inventory, kept_steps
from training.store.run.spec import RunSpec


def replay_to(run: Inventory, step: int) -> Replay | None:
    """None if the step is kept. Raises a UserError if it cannot be had."""
    if run.kept(step):
        return None
    spec, start = run.spec, run.spec.trajectory.start
    with naming_run(spec.name):
        if run.last_step == start:
            raise UserError("it has no step on record yet")
        if not start + bool(start) <= step <= run.last_step:
            raise UserError(f"there is no step {step}; it has steps {start + bool(start)} to {run.last_step}")
        if not spec.engine.exact:
            raise UserError(
                f"step {step} is not kept, and train.determinism is {spec.engine.determinism}: only an `exact` run can "
                f"be replayed. The kept steps are {', '.join(map(str, kept_steps(run))) or 'none'}"
            )
        if obstacle := (replay := Replay(run, step, step)).obstacle():
            raise UserError(f"step {step} is not kept, and cannot be replayed, since {obstacle}")
    return replay


def checkpoint_at(planner: Planner, run: Inventory, step: int | None, agrees: Callable[[Replay], bool]) -> Checkpoint:
    """Without a step, the newest that is kept. `agrees` is asked about a replay above `checkpoint.restore_hours`."""
    name, step = run.spec.name, max(kept_steps(run), default=run.last_step) if step is None else step
    if replay := replay_to(run, step):
        if not (replay.is_within_budget or agrees(replay)):
            raise UserError(
                f"run {name}: step {step} is not kept, and takes {replay}. To allow that, set checkpoint.restore_hours "
                f"above {replay.device_hours:.3g}"
            )
        with naming_run(name):
            _carry_out(planner, replay)
    if not (checkpoint := Inventory(run.spec).kept(step)):
        raise UserError(f"run {name}: step {step} was dropped again at once; ask for it once more")
    if (unaudited := run.spec.job.first_unaudited_step) and step >= unaudited:
        notify(f"warning: run {name}: no audit has followed step {step} yet")
    return checkpoint


def _carry_out(planner: Planner, replay: Replay) -> None:
    """Its last step stays, with the optimizer, until the next is asked for. So going through a run costs one replay."""
    run = replay.run.spec
    run.require_tokens(run.data.settings.training_sources())
    trajectory = replay.trajectory(["on demand", replay.last])
    assert trajectory  # only a run that is not exact can fork
    spec = replay.spec_on(trajectory, keeps_optimizer=True)
    spec = spec.model_copy(update={"code": planner.snapshot.folder, "weights_at": [replay.last]})
    spec.claim.awaited["on demand"] = [replay.last]
    spec = _on_this_machine(spec) if planner.launcher == "local" else spec
    owner = fingerprint(planner.member.id, run.name)
    run_file = planner.folder / "runs" / f"{uuid.uuid4().hex}.json"
    claim = trajectory.lineage / "claims" / f"{owner}-{trajectory.key}.json"
    planner.open_store()
    with FileLock(planner.store.lock):
        planner.snapshot.write()
        write_text(run_file, spec.model_dump_json(by_alias=True))
        write_text(claim, spec.claim.model_dump_json())
        spec.job.refusal.unlink(missing_ok=True)
    notify(f"run {run.name}: step {replay.last} is not kept; making {replay}")
    _wait(spec.job, Waiter(run_file, spec.goal, planner.launcher))
    if spec.job.refusal.exists():
        claim.unlink()
        raise UserError(f"step {replay.last} cannot be replayed, since {spec.job.refusal.read_text()}")
    for file, earlier in read_claims(trajectory.lineage).items():
        if file != claim and file.name.startswith(f"{owner}-") and not jobs.is_alive(Job.of(earlier.trajectory)):
            file.unlink(missing_ok=True)
    prune(run.claim)


def _wait(job: Job, waiter: Waiter) -> None:
    """After a Ctrl-C the job saves, and the same call goes on from there."""
    try:
        while not (job.refusal.exists() or waiter.poll()):
            time.sleep(0.1)
    finally:
        if jobs.is_alive(job):
            jobs.stop([job])


def _on_this_machine(spec: RunSpec) -> RunSpec:
    """With no more ranks than it has devices, however many the run had."""
    resources, width = spec.settings.resources, spec.engine.train.context_parallel
    if resources.fills_cores:
        return spec.model_copy(update={"cores": usable_cores()})
    devices = count_local_gpus() if resources.device == "cuda" else max(usable_cores(), width)
    if not (ranks := min(resources.ranks, devices) // width * width):
        raise UserError(f"a replay needs {width} GPU(s), and this machine has {devices}. Use the profile slurm")
    resources = resources.model_copy(update={"nodes": 1, "min_nodes": None, "devices_per_node": ranks})
    settings = spec.settings.model_copy(update={"resources": resources})
    return spec.model_copy(
        update={"settings": settings, "engine": spec.engine.model_copy(update={"devices_per_node": ranks})}
    )
