"""Ends a replay before it commits a step that is not the run's own."""

from typing import NoReturn

import torch.distributed as dist

from training.engine.between_ranks import from_first_rank
from training.engine.engine import Engine, StepResult
from training.errors import UserError
from training.store.attempts import setup_of
from training.store.checkpoints import Checkpoint
from training.store.files import write_text
from training.store.run.platform import is_bound
from training.store.run.spec import RunSpec
from training.trainer.guards import Guard
from training.trainer.platform import describe_setup, platform_differences
from training.trainer.replay.comparison import StepComparison


class HeldToRecord(Guard):
    """It sends nothing back: a replay that has left the record has nowhere to go."""

    def __init__(self, spec: RunSpec, engine: Engine, resumed: Checkpoint | None) -> None:
        self._job, self._comparison = spec.job, None
        if not (chain := spec.trajectory.followed()):
            return
        step = resumed.step if resumed else 0
        self._comparison = StepComparison(engine, chain, step)
        before = from_first_rank(None if dist.get_rank() or not chain.head else setup_of(chain.head))
        differences = from_first_rank(platform_differences(spec, before, describe_setup(engine)))
        if differences and is_bound(spec):
            self._refuse(
                f"the run was trained on another platform ({differences}). Replay it on that one, or set "
                "`on_platform_change: continue` to try whether this one gives the same bits"
            )

    def rejects(self, step: int, result: StepResult) -> bool:
        if self._comparison and (found := self._comparison.difference(step, result)):
            self._refuse(
                "step {step} came out with other bits than are on record ({metric}: {replayed} in place of "
                "{recorded}). The code or the platform differs, or a device has computed wrongly".format(**found)
            )
        return False

    def _refuse(self, why: str) -> NoReturn:
        if dist.get_rank() == 0:
            write_text(self._job.refusal, why)
        dist.barrier()
        raise UserError(why)
