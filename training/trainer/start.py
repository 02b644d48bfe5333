"""From a fresh process to a trainer that stands at the newest sound checkpoint."""

import gc
import os
from datetime import timedelta

import torch
import torch.distributed as dist

from training.devices.driver import require_gpu
from training.engine.backends import cost_of_determinism, warn_once
from training.engine.between_ranks import from_all_ranks, from_first_rank
from training.engine.hardware import common_hardware
from training.engine.loop.tensors import build_engine
from training.errors import UserError, notify
from training.store.attempts import Attempt
from training.store.backends import keep_backends
from training.store.checkpoints import PARTS, Checkpoint, DamagedCheckpoint
from training.store.files import remove
from training.store.hashes import require_unchanged
from training.store.run.spec import RunSpec
from training.trainer.audit.consequences import complete_withdrawal
from training.trainer.platform import check_platform, describe_setup
from training.trainer.trainer import GUARDS, Trainer
from training.trainer.watch import Watch

NO_TIME_LIMIT = timedelta(days=20)  # in milliseconds it still fits 32 bits


def join_ranks(spec: RunSpec, rendezvous: str) -> torch.device:
    device = torch.device("cpu")
    if spec.settings.resources.device == "cuda":
        require_gpu()
        # Some sites show a Slurm task only its own GPU.
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    # The watch reports a hang, and unlike torch it knows one from a suspension. Later groups take torch's defaults.
    vars(dist.distributed_c10d).update(default_pg_timeout=NO_TIME_LIMIT, default_pg_nccl_timeout=NO_TIME_LIMIT)
    between_gpus = os.environ.get("SAMERUN_GPU_COLLECTIVES", "nccl")  # with gloo, ranks can share a GPU
    dist.init_process_group(
        f"cpu:gloo,cuda:{between_gpus}" if device.type == "cuda" else "gloo",
        init_method=rendezvous,
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=NO_TIME_LIMIT,
    )
    return device


def agree_on_attempt(spec: RunSpec) -> Attempt:
    if dist.get_rank():
        return from_first_rank(None)
    spec.job.stop_request.unlink(missing_ok=True)
    return from_first_rank(
        spec.job.begin_attempt(str(os.getpid()), dist.get_world_size(), spec.trajectory.resume_step())
    )


def train_to_the_end(spec: RunSpec, attempt: Attempt, device: torch.device, watch: Watch) -> None:
    """After a rejected step the same processes resume as fresh ones would, so they give the same bits."""
    while start_trainer(spec := _agree_on_trajectory(spec), attempt, device, watch).run():
        watch.allow_for_start_up()
        for draft in attempt.staging.glob("[0-9]*/") if dist.get_rank() == 0 else ():
            remove(draft)
        torch.compiler.reset()
        gc.collect()  # the old engine has to make room for the new one


def _agree_on_trajectory(spec: RunSpec) -> RunSpec:
    """Rank 0 looks for all, since nodes may see a new file at different times."""
    for guard in () if dist.get_rank() else GUARDS:
        spec = guard.where_to_go_on(spec)
    return spec.on(from_first_rank(spec.trajectory))


def start_trainer(spec: RunSpec, attempt: Attempt, device: torch.device, watch: Watch) -> Trainer:
    leads = dist.get_rank() == 0
    if leads:
        require_unchanged(spec.read_in_place)
        complete_withdrawal(spec)
    resumed, warnings = _newest_sound_checkpoint(spec)
    hardware = common_hardware(device, spec.engine.devices_per_node)
    engine = build_engine(spec, device, hardware, resumed, attempt.staging)
    if leads:  # they may have changed while they were read
        require_unchanged(spec.read_in_place)
    setup = describe_setup(engine)
    warnings += check_platform(spec, setup, resumed)
    if leads:
        keep_backends(spec.trajectory.lineage, device.type, engine.backends.model_dump())
        setup |= {"step": resumed.step if resumed else 0, "warnings": warnings}
        origins = {"code": spec.provenance["fingerprints"]["code"], "git": spec.provenance["git"]}
        first = attempt.note("setup")  # there already if this attempt has been sent back
        note = first or setup | origins | {"rollbacks": len(spec.trajectory.rollbacks)}
        attempt.write_note("setup", **note | {"warnings": first.get("warnings", []) + warnings})
        notify(f"{spec.name}: from step {setup['step']} on {dist.get_world_size()} rank(s) with {setup['backends']}")
        if cost := cost_of_determinism(spec.engine, hardware, engine.backends):
            notify(cost)
    return Trainer(spec, attempt, engine, watch, resumed)


def _newest_sound_checkpoint(spec: RunSpec) -> tuple[Checkpoint | None, list[str]]:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    warnings = [] if rank else _incomplete_checkpoints(spec)
    while found := from_first_rank(None if rank else spec.trajectory.resume_checkpoint() or spec.resumable_origin()):
        by_rank = from_all_ranks(found.damaged_files(PARTS, slice(rank, None, ranks)))
        if not (damaged := sorted({name for names in by_rank for name in names})):
            break
        warnings.append(str(DamagedCheckpoint(found, damaged)))
        if rank == 0:
            found.discard(damaged)
    for warning in warnings:
        warn_once(warning)
    if spec.takes_over and not found:
        step = spec.trajectory.start
        raise UserError(f"from: step {step} of the other run is no longer kept; run the same command again")
    return found, warnings


def _incomplete_checkpoints(spec: RunSpec) -> list[str]:
    """Those that training would have gone on from, had they all their files."""
    later = [each for each in spec.trajectory.stored(spec.trajectory.resume_step()) if each.occupies("optimizer")]
    missing = {each: each.missing_files("weights") + each.missing_files("optimizer") for each in reversed(later)}
    return [str(DamagedCheckpoint(checkpoint, files)) for checkpoint, files in missing.items() if files]
