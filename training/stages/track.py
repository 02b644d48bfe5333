"""Sends W&B what the trainer has not: the evaluations that came later, and anything that it failed to send."""

from pathlib import Path

from training.results.tracking import open_log, sync_log
from training.spec import RunSpec
from training.store.files import write_json


def run(run: Path, key: str) -> None:
    spec = RunSpec.read(run)
    log = open_log(spec)
    assert log
    sync_log(log, spec)
    if log.close(wait=None):  # else W&B is down, and the next call tries again
        write_json(spec.trajectory.final.result(key), {"step": log.logged_step})
