"""Calls the user's probes, and sees to it that they leave the run as it is."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from training.data.batches.samples import MicroBatch
from training.engine.backends import warn_once
from training.engine.between_ranks import from_all_ranks, from_first_rank
from training.engine.engine import Engine
from training.engine.loop.feed import Batch
from training.engine.optim.sharded import local
from training.errors import UserError
from training.model.attention import stock_attention
from training.model.build import derive_seed
from training.model.config import is_user_model
from training.settings.user_code import load_definition
from training.store.files import write_text
from training.store.replays import note_probed
from training.store.run.spec import RunSpec


class ProbeBatch(NamedTuple):
    """The step's first micro-batch, on the model's device. All ranks get the same."""

    input_ids: Tensor
    targets: Tensor
    """The token after each input, or -100 where nothing is learned."""
    position_ids: Tensor | None
    step: int


class Probes:
    """All ranks make the same calls, since a sharded model can only be called by all at once."""

    def __init__(self, spec: RunSpec, engine: Engine) -> None:
        self._engine, self._functions = engine, dict(spec.probes)
        self._spec, self._followed = spec, spec.trajectory.followed()
        self._asked = {name: set(steps) for name, steps in spec.probe_steps.items()}
        self._every = {name: probe.every_steps for name, probe in spec.settings.monitor.probes.items()}

    def measure(self, step: int, batch: Batch) -> list[dict[str, Any]]:
        if not (due := [name for name in self._functions if self._is_due(name, step)]):
            return []
        first, engine, rows = from_first_rank(batch.micro_batches[0]), self._engine, []
        for name in due:
            before, call = self._sums(), partial(self._call, name, _copied(first, step, engine.device))
            outcome = engine.run_in_eval_mode(derive_seed(engine.spec.seed, step, "probe"), call)
            outcomes, changed = zip(*from_all_ranks((outcome, not before.equal(self._sums()))), strict=True)
            if any(changed):
                raise UserError(f"monitor.probes.{name}: it changed the model's weights. Nothing of that was saved")
            if failure := next((each for each in outcomes if isinstance(each, str)), None):
                # A measurement is not worth a run's place in the queue.
                warn_once(f"monitor.probes.{name} failed at step {step}, and is left out from here on: {failure}")
                del self._functions[name]
                write_text(self._spec.probe_failure(name), failure)
                continue
            rows += [{"name": key, "value": value} for key, value in outcomes[0].items()]
            if self._followed and dist.get_rank() == 0:
                note_probed(self._followed, step, name, outcomes[0])
        return rows

    def _is_due(self, name: str, step: int) -> bool:
        return step in self._asked.get(name, ()) if self._followed else step % self._every[name] == 0

    def _call(self, name: str, batch: ProbeBatch) -> dict[str, float] | str:
        """Its numbers by name, or why it failed."""
        model = self._engine.module
        with nullcontext() if is_user_model(self._engine.spec) else stock_attention(model.config):
            try:
                found = load_definition(self._functions[name], "function")(model, batch)
                named = {f"{name}.{key}": found[key] for key in found} if isinstance(found, Mapping) else {name: found}
                return {key: _number(value) for key, value in named.items()}
            except Exception as error:
                return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"

    def _sums(self) -> Tensor:
        """A cheap stand-in for the weights themselves, in comparing them before and after."""
        shards = [local(tensor) for tensor in self._engine.weights().values() if tensor.is_floating_point()]
        return torch.stack([shard.sum(dtype=torch.float32) for shard in shards]).nan_to_num()


def _copied(batch: MicroBatch, step: int, device: torch.device) -> ProbeBatch:
    copy = partial(torch.tensor, device=device)
    positions = None if batch.position_ids is None else copy(batch.position_ids)
    return ProbeBatch(copy(batch.input_ids), copy(batch.targets), positions, step)


def _number(value: Any) -> float:
    return float(value.full_tensor() if isinstance(value, DTensor) else value)
