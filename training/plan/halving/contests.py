"""Which runs a halving compares with each other, and whether their losses can be compared at all."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from training.data.batches.sizes import sequences_between
from training.errors import UserError
from training.fingerprint import fingerprint
from training.plan.identity import training_identity, written_identity
from training.plan.runs import PlannedRun
from training.settings.document import Document
from training.settings.halving import Halving
from training.settings.ranking import Ranking

Contender = list[str]
"""The names of runs that differ only in their seed. They go on or stop together."""

WAYS_OUT = "List the key that they differ in under halving.within, or leave one out with `halving: null`"
_ABSENT = "(absent)"


@dataclass(frozen=True)
class Contest:
    halving: Halving
    contenders: list[Contender]
    ranking: Ranking


def find_contests(runs: dict[str, PlannedRun]) -> list[Contest]:
    """One for all runs, or one for each combination of the values that `halving.within` names."""
    entrants = _entrants(runs)
    if not entrants:
        return []
    halving = entrants[0].spec.settings.halving
    assert halving
    for run in entrants:
        _require_fit(run, entrants[0], halving)
    contests = []
    for rivals in _grouped(entrants, halving.within):
        _require_comparable(rivals)
        for step in halving.at_steps:
            _require_equally_far(rivals, step)
        ranking = rivals[0].spec.claim.ranking or Ranking()
        if len({fingerprint(run.prepared.tokenizer.identity) for run in rivals}) > 1:
            ranking = ranking.across_tokenizers()
        contenders = defaultdict(list)
        for run in rivals:
            contenders[_apart_from_seed(run, runs)].append(run.spec.name)
        contests.append(Contest(halving, list(contenders.values()), ranking))
        rivals[0].notices.extend(_doubts(contests[-1], rivals))
    return contests


def _entrants(runs: dict[str, PlannedRun]) -> list[PlannedRun]:
    """A run that goes on from an entrant is not compared itself: it is trained if that one gets far enough."""
    entrants, followers = {}, set()
    for name, run in runs.items():
        origin = run.spec.settings.origin
        if origin and (origin.run in entrants or origin.run in followers):
            followers.add(name)
        elif run.spec.settings.halving:
            entrants[name] = run
    return list(entrants.values())


def _require_fit(run: PlannedRun, first: PlannedRun, halving: Halving) -> None:
    name, settings, trajectory = run.spec.name, run.spec.settings, run.spec.trajectory
    if settings.halving != halving:
        raise UserError(
            f"halving: runs {first.spec.name} and {name} have different ones. Write it once for the whole file; a run "
            "stays out of it with `halving: null`"
        )
    if not settings.can_be_ranked:
        raise UserError(f"halving: compares validation losses, so run {name} needs data.validation or data.holdout")
    if settings.rollback:
        raise UserError(
            f"halving: run {name} cannot have `rollback` too, which could undo a loss that others were stopped for. "
            "Remove one of the two, or leave the run out with `halving: null`"
        )
    if outside := [step for step in halving.at_steps if not trajectory.start < step < trajectory.steps]:
        raise UserError(
            f"halving.at_steps: run {name} trains steps {trajectory.start + 1} to {trajectory.steps}, so it cannot be "
            f"stopped early at step {outside[0]}. Choose another step, or leave the run out with `halving: null`"
        )


def _grouped(runs: list[PlannedRun], keys: list[str]) -> list[list[PlannedRun]]:
    written = [Document(run.spec.settings.as_written() if keys else {}) for run in runs]
    found = [{key: document.get(tuple(key.split(".")), _ABSENT) for key in keys} for document in written]
    for key in keys:
        if all(values[key] is _ABSENT for values in found):
            raise UserError(f"halving.within: no run has a setting {key}")
    groups = defaultdict(list)
    for run, values in zip(runs, found, strict=True):
        groups[fingerprint(values)].append(run)
    return list(groups.values())


def _require_comparable(rivals: list[PlannedRun]) -> None:
    first = _yardstick(rivals[0])
    for run in rivals[1:]:
        if differing := [key for key, value in _yardstick(run).items() if value != first[key]]:
            raise UserError(
                f"halving: the validation losses of runs {rivals[0].spec.name} and {run.spec.name} cannot be compared, "
                f"since they differ in {differing[0]}. {WAYS_OUT}"
            )


def _require_equally_far(rivals: list[PlannedRun], step: int) -> None:
    """Runs are level if they have seen as many samples, or the same share of all that they are going to see."""
    seen, shares = set(), set()
    for run in rivals:
        train, trajectory = run.spec.settings.train, run.spec.trajectory
        seen.add(samples := sequences_between(train, 0, step))
        shares.add(samples / sequences_between(train, 0, trajectory.steps))
    if len(seen) > 1 and len(shares) > 1:
        raise UserError(
            f"halving: by step {step}, the runs have trained on {min(seen):,} to {max(seen):,} samples, so those with "
            f"larger batches would win only because they are further along. {WAYS_OUT}"
        )


def _yardstick(run: PlannedRun) -> dict[str, Any]:
    """What a validation loss depends on, apart from the model."""
    settings, data = run.spec.settings, run.spec.settings.data
    held_out = data.training_sources() if data.holdout else []
    rewards = [settings.objective.rewards, settings.answer_tokens]  # its other settings play no part in a validation
    return {
        "data.validation": run.prepared.source_identities(data.validation),
        "data.holdout": data.holdout,
        "the sources that data.holdout takes from": run.prepared.source_identities(held_out),
        "the tokenizer": None
        if settings.objective.name in ("cross_entropy", "distill")
        else run.prepared.tokenizer.identity,
        "data.sequence_length": data.sequence_length,
        "data.batching": [data.batching_of(name) for name in held_out + data.validation],
        "evaluation.rank_by": settings.ranking,
        "evaluation.samples": settings.evaluation.samples,
        "objective": rewards if settings.objective.samples else run.prepared.objective_identity,
    }


def _apart_from_seed(run: PlannedRun, runs: dict[str, PlannedRun]) -> str:
    trajectory, origin = run.spec.trajectory, run.spec.settings.origin
    parent = origin and [_apart_from_seed(runs[origin.run], runs), run.spec.ancestors[0].steps, origin.load]
    identity = training_identity(written_identity(run.prepared), run.spec.engine.determinism)
    return fingerprint(identity | {"seed": None}, trajectory.name(trajectory.steps), parent)


def _doubts(contest: Contest, rivals: list[PlannedRun]) -> list[str]:
    halving, count = contest.halving, len(contest.contenders)
    if halving.places(count) == count:
        why = f"{halving.keep} of {count} is rounded up to all" if count > 1 else "no other setting competes with it"
        return [f"warning: halving: run {rivals[0].spec.name} is compared with nothing, since {why}"]
    return []
