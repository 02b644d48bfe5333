"""The training loop, for pretraining and fine-tuning alike."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from training.engine.engine import Engine, StepResult
from training.engine.loop.feed import Batch, Feed
from training.engine.loop.schedule import learning_rate
from training.store.trajectory import Trajectory


class Observer(Protocol):
    """What happens around the steps, such as recording and saving. It may end the loop, but changes no bit."""

    def flag(self) -> int:
        """What this rank asks of all ranks. The largest comes back in the step's result."""
        return 0

    def watching(self, step: int, batch: Batch) -> AbstractContextManager[Callable[[], None] | None]:
        """Around a step. Yields what is to be called while the gradients are there."""
        return nullcontext()

    def after_step(self, step: int, lr: float, batch: Batch, result: StepResult) -> bool:
        """Returns whether to go on."""


def train(engine: Engine, feed: Feed, trajectory: Trajectory, steps_done: int, observer: Observer) -> None:
    for step in range(steps_done + 1, trajectory.steps + 1):
        if (batch := feed.take(step)) is None:
            break
        lr = learning_rate(trajectory, step)
        with observer.watching(step, batch) as before_update:
            result = engine.step(step, batch.micro_batches, batch.terms, lr, observer.flag, before_update)
        if not observer.after_step(step, lr, batch, result):
            break
