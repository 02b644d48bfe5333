"""One rank of `samerun verify`: trains some steps again, commits nothing, and compares them with their records."""

import os
from typing import Any

from training.engine.between_ranks import from_all_ranks
from training.engine.engine import Engine, StepResult
from training.engine.hardware import common_hardware
from training.engine.loop.feed import Batch
from training.engine.loop.loop import Observer, train
from training.engine.loop.references import provide_references
from training.engine.loop.tensors import build_engine, tensor_checksums
from training.store.chains import Chain
from training.store.run.spec import RunSpec
from training.trainer.rank import RENDEZVOUS_VARIABLE
from training.trainer.replay.comparison import StepComparison
from training.trainer.start import join_ranks
from training.trainer.trainer import open_feed


def replay(spec: RunSpec, first: int, last: int) -> dict[str, Any]:
    """Returns the first difference, if there is one."""
    trajectory, chain = spec.trajectory, spec.trajectory.chain()
    begin = next((each for each in chain.checkpoints if each.step == first), None) if first else None
    device = join_ranks(spec, os.environ[RENDEZVOUS_VARIABLE])
    hardware = common_hardware(device, spec.engine.devices_per_node)
    engine = build_engine(spec, device, hardware, begin, trajectory.lineage)
    provide_references(spec, engine, first, from_all_ranks)
    comparison = _Comparison(engine, chain, first)
    train(engine, open_feed(spec, engine, from_all_ranks), trajectory.until(last), first, comparison)
    return comparison.difference


class _Comparison(Observer):
    """Goes on from the first difference to the next saved step, where each tensor's checksum is on record."""

    def __init__(self, engine: Engine, chain: Chain, first: int) -> None:
        self._engine, self._saved, self._steps = engine, chain.own, StepComparison(engine, chain, first)
        self.difference: dict[str, Any] = {}

    def after_step(self, step: int, lr: float, batch: Batch, result: StepResult) -> bool:
        self.difference = self.difference or self._steps.difference(step, result)
        if step in self._saved and (record := self._saved[step].record):
            checksums = tensor_checksums(self._engine.weights())
            if tensors := [name for name, checksum in record.tensors.items() if checksums.get(name) != checksum]:
                self.difference = {"step": step} | self.difference | {"tensors": tensors, "tensors_at": step}
                return False
        return True
