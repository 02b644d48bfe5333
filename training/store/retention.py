"""Which states stay. Each run files a claim in its lineage, and a state goes only when no claim wants it."""

from pathlib import Path

from pydantic import BaseModel

from training.settings.operations import Checkpoint
from training.store.files import read_json, remove
from training.store.states import State
from training.store.trajectory import Trajectory


class Claim(BaseModel, frozen=True):
    trajectory: Trajectory
    checkpoint: Checkpoint
    branches: list[int] = []
    """Steps that other runs go on from."""
    awaited: dict[str, list[int]] = {}
    """By result key, the steps whose weights stay until that result is there."""
    ranked_by: str | None = None
    """The key of the validation results that decide which steps are best."""

    def wanted(self) -> set[Path]:
        """The folders of weights and optimizers that this run needs."""
        states = self.trajectory.states()
        every = self.checkpoint.keep_every_steps
        resumable = [state for state in states if state.resumable]
        whole = resumable[-self.checkpoint.keep_last :]
        if not self.checkpoint.final_optimizer and self.trajectory.final.exists:
            whole = [state for state in whole if state != self.trajectory.final]
        whole += [state for state in resumable if state.step in self.branches or (every and state.step % every == 0)]
        weights = [*whole, self.trajectory.final, *self.best(self.checkpoint.keep_best)]
        for key, steps in self.awaited.items():
            awaited = set(steps)
            weights += [state for state in states if state.step in awaited and not state.result(key).exists()]
        return {state.folder / "weights" for state in weights} | {state.folder / "optimizer" for state in whole}

    def best(self, count: int) -> list[State]:
        """Of the kept states, those with the lowest validation loss."""
        if not (self.ranked_by and count):
            return []
        kept = [state for state in self.trajectory.states() if state.has("weights")]
        losses = {state: read_json(state.result(self.ranked_by), {}).get("loss") for state in kept}
        return sorted((state for state in kept if losses[state] is not None), key=lambda state: losses[state])[:count]


def unwanted(states: list[State], claims: list[Claim]) -> list[Path]:
    # Listed before the claims are asked, so that a state committed meanwhile is not taken for an unwanted one.
    held = [state.folder / part for state in states for part in ("optimizer", "weights") if state.has(part)]
    pinned = {state.folder for state in states if state.pin.exists()}
    wanted = {folder for claim in claims for folder in claim.wanted()}
    return [folder for folder in held if folder not in wanted and folder.parent not in pinned]


def read_claims(lineage: Path) -> dict[Path, Claim]:
    claims = {}
    for file in (lineage / "claims").glob("[!.]*.json"):
        claim = Claim.model_validate_json(file.read_bytes())
        moved = claim.trajectory.model_copy(update={"lineage": lineage})  # the store may have moved since
        claims[file] = claim.model_copy(update={"trajectory": moved})
    return claims


def prune(claim: Claim) -> None:
    """Frees what is no longer needed on one run's way."""
    states = claim.trajectory.states()
    for folder in unwanted(states, list(read_claims(claim.trajectory.lineage).values()) or [claim]):
        remove(folder)
