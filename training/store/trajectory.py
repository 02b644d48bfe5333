"""The way of one run through a lineage.

A lineage holds the runs that differ only in their learning rates, skipped batches and length. Within it a state is
named after its step and what the steps up to it saw of those. Resume, extension and shared trunks all follow: runs
find the same state under the same name for as long as they are the same run.
"""

import bisect
from pathlib import Path

from pydantic import BaseModel

from training.schedule import Segment, learning_rate, prefix
from training.store.fingerprint import fingerprint
from training.store.states import State


class Trajectory(BaseModel, frozen=True):
    lineage: Path
    start: int = 0
    """The step that the lineage begins at: above 0 if it goes on from another run's state."""
    steps: int
    schedule: list[Segment]
    skips: list[tuple[int, int]] = []

    def lr(self, step: int) -> float:
        return learning_rate(self.schedule, step)

    def batch(self, step: int) -> int:
        """The number of the batch that a step trains on: the step's own, unless earlier batches are skipped."""
        for first, last in self.skips:
            if first <= step:
                step += last - first + 1
        return step

    def name(self, step: int) -> str:
        skips = [skip for skip in self.skips if skip[0] <= self.batch(step)]
        return f"{step:09d}-{fingerprint(prefix(self.schedule, self.start, step), skips)[:12]}"

    def state(self, step: int) -> State:
        return State(self.lineage / "steps" / self.name(step))

    @property
    def final(self) -> State:
        return self.state(self.steps)

    def until(self, step: int) -> "Trajectory":
        return self.model_copy(update={"steps": step})

    def passes(self, state: State) -> bool:
        return self.start <= state.step <= self.steps and state == self.state(state.step)

    def states(self) -> list[State]:
        """The committed states on the way, oldest first."""
        return [state for state in lineage_states(self.lineage) if self.passes(state)]

    def resume_state(self) -> State | None:
        return next((state for state in reversed(self.states()) if state.resumable), None)

    def resume_step(self) -> int:
        state = self.resume_state()
        return state.step if state else self.start

    def divergence(self) -> State | None:
        return next((state for state in self.states() if state.diverged), None)

    def shared_steps(self, other: "Trajectory") -> int:
        """The last step at which the two are still the same run; -1 if they never are."""
        if self.lineage != other.lineage:
            return -1
        steps = range(self.start, min(self.steps, other.steps) + 1)
        return self.start + bisect.bisect(steps, False, key=lambda step: self.name(step) != other.name(step)) - 1


def lineage_states(lineage: Path) -> list[State]:
    return [State(folder) for folder in sorted((lineage / "steps").glob("[0-9]*"))]
