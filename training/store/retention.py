"""Which weights and optimizers stay. Runs share checkpoints, so a part goes only when none of them wants it."""

from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

from pydantic import BaseModel, ValidationError

from training.settings.ranking import Ranking
from training.store.attempts import Attempt, Job
from training.store.checkpoints import PARTS, Checkpoint
from training.store.files import DamagedFile, names_in, read_checked_json, remove
from training.store.ranking import cost
from training.store.replays import replayed
from training.store.trajectory import Trajectory


class Retention(BaseModel, frozen=True):
    """A running job that reads format 1 fails on an unknown key here, so a new one belongs in `Claim`."""

    keep_last: int = 2
    keep_best: int = 0
    keep_every_steps: int | None = None
    final_optimizer: bool = True


class Claim(BaseModel, frozen=True):
    """A run's statement of which checkpoints it wants kept. Each run stores one in its lineage's `claims/`."""

    trajectory: Trajectory
    checkpoint: Retention
    branches: list[int] = []
    """Steps that other runs go on from."""
    awaited: dict[str, list[int]] = {}
    """By result key, the steps whose weights stay until that result is there."""
    ranked_by: str | None = None
    """The key of the validation results that decide which steps are best."""
    ranks_averaged: bool = False
    ranking: Ranking | None = None
    ranked_by_earlier: list[str] = []
    """The keys of the same results as earlier code made them."""

    def on(self, trajectory: Trajectory) -> "Claim":
        return self if trajectory is self.trajectory else self.model_copy(update={"trajectory": trajectory})

    def current(self) -> "Claim":
        return self.on(self.trajectory.current())

    def abandoned(self) -> list[Checkpoint]:
        """The checkpoints that its rollbacks have left behind."""
        return [
            checkpoint
            for left, note in self.trajectory.abandoned()
            for checkpoint in left.until(note.detected_at).stored(after=note.back_to)
        ]

    def wanted(self, on_its_way: list[Checkpoint]) -> set[Path]:
        """The folders of weights and optimizers that this run needs, given all checkpoints that may have any."""
        trajectory, keep = self.trajectory, self.checkpoint
        kept = [checkpoint for checkpoint in on_its_way if checkpoint.has("weights")]
        chain = set(takewhile(lambda each: each.step >= kept[0].step, trajectory.chain().backwards()) if kept else ())
        own = [checkpoint for checkpoint in kept if checkpoint in chain]
        resumable = [checkpoint for checkpoint in own if checkpoint.resumable]
        final = [checkpoint for checkpoint in own if checkpoint.step == trajectory.steps]
        whole = [each for each in resumable[-keep.keep_last :] if keep.final_optimizer or each not in final]
        whole += [each for each in resumable if keep.keep_every_steps and each.step % keep.keep_every_steps == 0]
        whole += [checkpoint for checkpoint in kept if checkpoint.step in self.branches]
        furthest = max((checkpoint.step for checkpoint in kept if checkpoint.resumable), default=None)
        whole += [checkpoint for checkpoint in kept if checkpoint.step == furthest and not final]  # of whichever fork
        whole += self._to_go_back_to(resumable) if keep.final_optimizer or not final else []
        if not final and (unaudited := Job.of(trajectory).first_unaudited_step):
            whole += [each for each in resumable if each.step < unaudited][-1:]  # for a failed audit to go back to
        own += set(replayed(trajectory.lineage, chain)).intersection(kept)
        weights = whole + self._best(own)
        weights += [] if trajectory.retrace else final  # a replay has no result of its own
        for key, steps in self.awaited.items():
            due = set(steps)
            weights += [
                each
                for each in kept
                if each.step in due and read_checked_json(each.result(key)) is None and (each in own or _is_fresh(each))
            ]
        return {each.folder / "weights" for each in weights} | {each.folder / "optimizer" for each in whole}

    def _to_go_back_to(self, resumable: list[Checkpoint]) -> list[Checkpoint]:
        """The newest checkpoint that no rollback can abandon, and the next, which is going to take its place."""
        if not (self.trajectory.reach and (head := self.trajectory.head())):
            return []
        safe = sum(checkpoint.step <= head.step - self.trajectory.reach for checkpoint in resumable)
        return resumable[max(safe - 1, 0) : safe + 1]

    def _best(self, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
        if not (self.ranked_by and self.checkpoint.keep_best):
            return []
        losses = {}
        for checkpoint in checkpoints:
            results = (read_checked_json(checkpoint.result(key)) for key in (self.ranked_by, *self.ranked_by_earlier))
            found = next(filter(None, results), None)
            if found and (loss := cost(found, self.ranking or Ranking(), self.ranks_averaged)) is not None:
                losses[checkpoint] = loss
        return sorted(losses, key=lambda checkpoint: losses[checkpoint])[: self.checkpoint.keep_best]


def _awaits_result(checkpoint: Checkpoint, claims: list[Claim]) -> bool:
    keys = {key for claim in claims for key, steps in claim.awaited.items() if checkpoint.step in steps}
    return any(read_checked_json(checkpoint.result(key)) is None for key in keys)


def _is_fresh(checkpoint: Checkpoint) -> bool:
    """Its job may be about to move the ref to it."""
    attempt = Attempt.that_wrote(checkpoint)
    return attempt is not None and not attempt.fenced


def unwanted(
    checkpoints: list[Checkpoint], claims: Iterable[Claim], trajectory: Trajectory | None = None
) -> list[Path]:
    """`trajectory` says that the checkpoints are all those on it that have a part, so that it need not be listed."""
    # Listed before the claims are asked, so that a checkpoint committed meanwhile is not taken for an unwanted one.
    doomed = {each.folder / part: each for each in checkpoints for part in reversed(PARTS) if each.occupies(part)}
    for claim in claims:
        for to_branch in map(claim.trajectory.ending_at, claim.branches if claim.trajectory.rollbacks else ()):
            # The run that goes on from this step does not follow a later rollback.
            doomed = {folder: each for folder, each in doomed.items() if not to_branch.ends_with(each)}
        if any(map(claim.trajectory.passes, doomed.values())):
            wanted = claim.wanted(checkpoints if claim.trajectory == trajectory else claim.trajectory.stored())
            doomed = {folder: checkpoint for folder, checkpoint in doomed.items() if folder not in wanted}
    return [folder for folder, checkpoint in doomed.items() if not checkpoint.pin.exists()]


def read_claims(lineage: Path) -> dict[Path, Claim]:
    files = [lineage / "claims" / name for name in names_in(lineage / "claims")]
    return {file: _parse_claim(file, file.read_bytes()).current() for file in files}


@lru_cache(maxsize=2000)
def _parse_claim(file: Path, content: bytes) -> Claim:
    try:
        claim = Claim.model_validate_json(content)
    except ValidationError:
        raise DamagedFile(file) from None
    return claim.on(claim.trajectory.model_copy(update={"lineage": file.parents[1]}))  # the store may have moved since


def prune(claim: Claim, checkpoints: list[Checkpoint] | None = None) -> list[Checkpoint]:
    """Frees what is no longer needed on one run's trajectory, and returns the checkpoints that still have a part.

    A trainer hands those back with its next one, and so a save costs the same however long the run has become.
    """
    claim = claim.current()
    trajectory, abandoned = claim.trajectory, claim.abandoned() if checkpoints is None else []
    checkpoints = trajectory.stored() if checkpoints is None else sorted(set(checkpoints), key=lambda each: each.step)
    with suppress(DamagedFile, FileNotFoundError):  # nothing goes while a claim cannot be read
        claims = list(read_claims(trajectory.lineage).values())
        # A filed claim is newer than the one that a job was started with, which counts only if the file is lost.
        claims += [claim] * all(other.trajectory != trajectory for other in claims)
        claims.sort(key=lambda other: other.trajectory != trajectory)
        for folder in unwanted(checkpoints, claims, trajectory):
            remove(folder)
        being_read = {each.folder / "weights" for each in abandoned if _awaits_result(each, claims)}
        for folder in set(unwanted(abandoned, claims)) - being_read:
            remove(folder)
    return [checkpoint for checkpoint in checkpoints if any(map(checkpoint.occupies, PARTS))]
