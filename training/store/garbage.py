"""What is no longer needed by any entry in use, any pin, or any claim (a run's statement of what it wants kept)."""

import time
from collections.abc import Iterator
from pathlib import Path

from training.store import own
from training.store.attempts import Attempt, Job
from training.store.chains import Chain
from training.store.checkpoints import Checkpoint, lineage_checkpoints
from training.store.refs import Ref
from training.store.retention import Claim, read_claims, unwanted
from training.store.store import Store

# A younger draft may still have its writer.
ABANDONED_SECONDS = 24 * 3600


def find_garbage(store: Store, used: set[Path], claims: list[Claim], *, spare_inputs: bool) -> Iterator[Path]:
    """`used` holds entries and claim files. `claims` count as well, filed or not."""
    for kind in ("plans", "code", *(() if spare_inputs else own.INPUT_KINDS)):
        yield from (entry for entry in own.written(store.root, kind) if entry not in used)
    yield from (draft for draft in own.drafts(store.root) if time.time() - draft.stat().st_mtime > ABANDONED_SECONDS)

    lineages = {lineage: lineage_checkpoints(lineage) for lineage in own.written(store.root, "runs")}
    filed = {file: claim for lineage in lineages for file, claim in read_claims(lineage).items()}
    holding = [*(claim.current() for claim in claims), *(claim for file, claim in filed.items() if file in used)]
    # What a lost claim wanted is unknown, so its whole lineage stays.
    unknown = {file.parents[1] for file in used if file.parent.name == "claims" and file not in filed}
    roots = [each for lineage, found in lineages.items() for each in found if lineage in unknown or each.pin.exists()]
    reached = _reach(holding, roots)
    for lineage, checkpoints in lineages.items():
        if lineage in unknown:
            continue
        own_claims = [claim for claim in holding if claim.trajectory.lineage == lineage]
        if not own_claims and reached.isdisjoint(checkpoints):
            yield lineage
            continue
        yield from (file for file in filed if file.parents[1] == lineage and file not in used)
        yield from _garbage_within(lineage, checkpoints, reached, own_claims)


def _reach(claims: list[Claim], roots: list[Checkpoint]) -> set[Checkpoint]:
    """All that lies on a claim's trajectory or on one that a rollback has left, the roots, and their parents."""
    reached: set[Checkpoint] = set()
    for claim in claims:
        # Abandoned steps are never trained again, so those that have lost a file go once the note can stand for them.
        left = [
            trajectory
            for trajectory, note in claim.trajectory.abandoned()
            if not trajectory.note_file(note.detected_at).exists()
            or not trajectory.chain().lost_stretches(after=note.back_to)
        ]
        for trajectory in (claim.trajectory, *left):
            reached.update(trajectory.stored(), trajectory.chain().checkpoints)
    for root in sorted(roots, key=lambda checkpoint: -checkpoint.step):
        if root not in reached:
            reached.update(Chain(root).checkpoints)
    return reached


def _garbage_within(
    lineage: Path, checkpoints: list[Checkpoint], reached: set[Checkpoint], claims: list[Claim]
) -> Iterator[Path]:
    """Refs come before what they name, and children before parents, so that an interruption leaves no loose end."""
    staying = [checkpoint for checkpoint in checkpoints if checkpoint in reached]
    doomed = {checkpoint.name: checkpoint for checkpoint in checkpoints if checkpoint not in reached}
    yield from (file for file in sorted(lineage.glob("refs/*.json")) if (ref := Ref.read(file)) and ref.head in doomed)
    for checkpoint in sorted(doomed.values(), key=lambda checkpoint: -checkpoint.step):
        yield from (folder for folder in (checkpoint.folder, checkpoint.results) if folder.exists())
    jobs = {Job.of(claim.trajectory).folder for claim in claims}
    jobs |= {attempt.folder.parents[1] for attempt in map(Attempt.that_wrote, staying) if attempt}
    yield from (job for job in sorted(lineage.glob("jobs/*/")) if job not in jobs)
    yield from unwanted(staying, claims)
    exported = {claim.trajectory.name(step) for claim in claims for step in (claim.trajectory.steps, *claim.branches)}
    planned = (claim.trajectory.planned_name(step) for claim in claims for step in claim.branches)
    exported |= {_without_bits(name) for name in planned}
    exported |= {_without_bits(checkpoint.folder.name) for checkpoint in staying if checkpoint.pin.exists()}
    gone = {checkpoint.results for checkpoint in doomed.values()}
    for export in sorted(lineage.glob("results/*/[!.]*/")):
        if _without_bits(export.parent.name) not in exported and export.parent not in gone:
            yield export


def _without_bits(name: str) -> str:
    return "-".join(name.split("-")[:2])
