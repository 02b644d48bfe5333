"""The trainer's side of W&B: it starts a process that follows the attempt through the store, and does nothing else."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from training.errors import notify
from training.store.attempts import Attempt
from training.store.files import write_text
from training.store.run.spec import RunSpec
from training.trainer.tracking.outbox import as_warning, start_process
from training.trainer.tracking.rows import is_tracked

SPEC_FILE = "followed.json"  # in the attempt's staging folder
INTERRUPTIONS = ("warned", "terminated")


@contextmanager
def followed(spec: RunSpec, attempt: Attempt) -> Iterator[None]:
    """Around the training of the first rank. After a failure nothing is waited for: the process notices by itself."""
    follower = None
    if is_tracked(spec):
        with as_warning():
            write_text(attempt.staging / SPEC_FILE, spec.model_dump_json(by_alias=True))
            follower = start_process("wandb_live", attempt.folder, str(os.getpid()))
    yield
    if follower:
        try:
            follower.wait(5 if attempt.note("ending").get("reason") in INTERRUPTIONS else 20)
        except subprocess.TimeoutExpired:
            follower.kill()  # which loses no row
            notify("warning: W&B has not taken the last rows yet; they are kept and sent later")
