"""The trainer's hook for a feature that may reject a step, and send the run back to an earlier one."""

from training.engine.between_ranks import Gather
from training.engine.engine import Engine, StepResult
from training.store.checkpoints import Checkpoint
from training.store.run.spec import RunSpec


class Guard:
    """All ranks make the same calls, except where it says otherwise."""

    def __init__(self, spec: RunSpec, engine: Engine, resumed: Checkpoint | None) -> None: ...

    @staticmethod
    def where_to_go_on(spec: RunSpec) -> RunSpec:
        """On rank 0, before a trainer starts: the run after all that it has been sent back for."""
        return spec

    def at_step(self, step: int, gather: Gather) -> None:
        """At the start and after each step that stands. `gather` returns None once a signal has come."""

    def rejects(self, step: int, result: StepResult) -> bool:
        raise NotImplementedError

    def send_back(self, step: int, /) -> None:
        """Once the rejected step is on record."""
