"""A rank's process from start to exit: signals first, then the slow imports, and a named cause for any failure."""

import gc
import importlib
import os
import shutil
import sys
import traceback
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NoReturn

from training.errors import UserError
from training.store.attempts import Attempt
from training.store.run.spec import RunSpec
from training.store.sharing import share_with_group
from training.trainer.diagnosis import diagnose
from training.trainer.watch import Watch

ATTEMPT_VARIABLE = "SAMERUN_ATTEMPT"
RENDEZVOUS_VARIABLE = "SAMERUN_RENDEZVOUS"


def run_rank(run_file: Path, watch: Watch) -> NoReturn:
    """A launcher names the attempt in the environment. Under plain torchrun, the ranks begin one themselves."""
    spec, rank = RunSpec.read(run_file), int(os.environ["RANK"])
    attempt = Attempt(Path(os.environ[ATTEMPT_VARIABLE])) if ATTEMPT_VARIABLE in os.environ else None
    hang_seconds = spec.settings.resources.hang_minutes * 60
    status = 1
    try:
        share_with_group(spec.store)
        if attempt:
            _log_to(attempt.log(rank))
            watch.guard(spec.job, attempt, rank, hang_seconds)
        import_trainer(spec)
        from training.trainer.start import agree_on_attempt, join_ranks, train_to_the_end
        from training.trainer.tracking.following import followed

        device = join_ranks(spec, os.environ.get(RENDEZVOUS_VARIABLE, "env://"))
        if attempt is None:
            attempt = agree_on_attempt(spec)
            watch.guard(spec.job, attempt, rank, hang_seconds)
        with followed(spec, attempt) if rank == 0 else nullcontext():
            train_to_the_end(spec, attempt, device, watch)
        status = 0
    except BaseException as error:  # torch.distributed.checkpoint raises a BaseException
        reason, message = diagnose(error, spec)
        if attempt and reason == "disk full":
            attempt.release_room()
            for draft in attempt.staging.glob("*/*/"):
                shutil.rmtree(draft, ignore_errors=True)
        is_plain = isinstance(error, UserError) or reason == "disk full"
        report = f"samerun: error: {message}" if is_plain else traceback.format_exc()
        with suppress(OSError):
            print(report, file=sys.stderr)
        if attempt:
            attempt.report_fault(rank, reason, message)
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)  # an orderly exit would wait for threads that wait for ranks that are gone


def import_trainer(spec: RunSpec) -> None:
    """The slow imports. They make objects that live for good, so looking for garbage among them only costs time."""
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Local to the node: ranks of several nodes that compile into one shared folder corrupt each other's files.
    cache = Path(os.environ.get("SLURM_TMPDIR") or "/tmp", f"samerun-compiled-{os.getuid()}")
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache))
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache / "triton"))
    if spec.settings.resources.device == "cpu":  # else a library may open a GPU, which a fork does not survive
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    gc.disable()
    for module in ("training.trainer.start", "transformers.modeling_utils", "transformers.models.auto.modeling_auto"):
        importlib.import_module(module)
    gc.freeze()
    gc.enable()


def _log_to(path: Path) -> None:
    with path.open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
