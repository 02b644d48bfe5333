"""Sends W&B what it did not get during training: later evaluations, and anything that failed to arrive."""

from pathlib import Path

from training.store.files import write_json
from training.store.run.inventory import Inventory
from training.store.run.spec import RunSpec
from training.trainer.tracking.outbox import DELETED, as_warning
from training.trainer.tracking.rows import is_tracked, open_log, settled_rows


def run(run: Path, key: str) -> None:
    stored = Inventory(RunSpec.read(run))
    if not is_tracked(stored.spec):  # by WANDB_MODE, so a later call may still send it
        return
    is_over = bool(stored.final or stored.diverged or stored.spec.halved)
    with as_warning():
        for _ in range(2):  # a run that was deleted in W&B begins anew
            log = open_log(stored.spec)
            log.outbox.put(*settled_rows(stored, log.outbox.ledger()["step"], is_over=is_over))
            if log.deliver(int(stored.diverged)) and (head := stored.chain.head):
                write_json(head.result(key), {"step": log.outbox.ledger()["step"]})
            if not (log.folder / DELETED).exists():
                return
