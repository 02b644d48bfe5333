"""Compares each step that is trained again with its row of the metrics. All ranks make the same calls."""

from typing import Any

import torch.distributed as dist

from training.engine.between_ranks import from_first_rank
from training.engine.engine import Engine, StepResult
from training.store.chains import Chain, differing
from training.store.checkpoints import DIGEST, METRICS
from training.trainer.digest import WeightsDigest


class StepComparison:
    def __init__(self, engine: Engine, chain: Chain, after: int) -> None:
        self._digest = WeightsDigest(engine.module, engine.device)
        self._rows = {} if dist.get_rank() else {int(row["step"]): row for row in chain.rows(METRICS, after)}

    def difference(self, step: int, result: StepResult) -> dict[str, Any]:
        """Empty if there is none, or if the step's row is lost."""
        replayed = {"loss": repr(result.loss), "grad_norm": repr(result.grad_norm), DIGEST: str(self._digest.take())}
        row, found = self._rows.get(step, {}), {}
        for name in differing(row, replayed)[:1]:
            found = {"step": step, "metric": name, "recorded": row[name], "replayed": replayed[name]}
        return from_first_rank(found)
