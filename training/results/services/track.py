"""Sends W&B what it did not get during training: later evaluations, and anything that failed to arrive."""

from pathlib import Path

from training.store.files import write_json
from training.store.run.inventory import Inventory
from training.store.run.spec import RunSpec
from training.trainer.tracking.outbox import DELETED, WandbLog
from training.trainer.tracking.rows import is_tracked, open_log, settled_rows


def run(run: Path, key: str) -> None:
    stored = Inventory(RunSpec.read(run))
    if not is_tracked(stored.spec):  # by WANDB_MODE, so a later call may still send it
        return
    if not _send(stored, key, log := open_log(stored.spec)) and (log.folder / DELETED).exists():
        _send(stored, key, open_log(stored.spec))


def _send(stored: Inventory, key: str, log: WandbLog) -> bool:
    log.exit_code = int(stored.diverged)
    is_over = bool(stored.final or stored.diverged or stored.spec.halved)
    log.sync(*settled_rows(stored, log.logged_step, is_over=is_over))
    is_sent = log.close(wait=None)  # if not, W&B is down, and the next call tries again
    if is_sent and (head := stored.chain.head):
        write_json(head.result(key), {"step": log.logged_step})
    return is_sent
