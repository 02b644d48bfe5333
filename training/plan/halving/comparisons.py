"""Which runs of a sweep go on. Nothing is remembered: each plan works it out anew from the stored evaluations."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from training.errors import UserError, notify
from training.plan.halving.common_documents import losses_on_common_documents
from training.plan.halving.contests import Contender, find_contests
from training.plan.runs import PlannedRun
from training.settings.ranking import Ranking
from training.store.ranking import cost, require_ranked_figure
from training.store.run.inventory import Inventory
from training.store.run.spec import RunSpec

BY_LOSS = Ranking()


class Score(NamedTuple):
    """Of one contender. Lower is better."""

    diverged_share: float
    mean_loss: float
    """Of the seeds that have not diverged."""


class Stop(NamedTuple):
    step: int
    reason: str


@dataclass(frozen=True)
class Comparison:
    step: int
    contenders: list[Contender]
    places: int
    """How many go on. So do all that tie with the last of them, since nothing but their order could part them."""
    ranking: Ranking = BY_LOSS

    @property
    def runs(self) -> list[str]:
        return [name for contender in self.contenders for name in contender]

    def losers(self, losses: dict[str, float]) -> dict[str, Stop]:
        scores = [_score([losses[name] for name in contender]) for contender in self.contenders]
        order = sorted(scores)
        stops: dict[str, Stop] = {}
        for contender, score in zip(self.contenders, scores, strict=True):
            if (rank := order.index(score) + 1) > self.places:
                reason = f"Stopped at step {self.step}, where {_in_words(score, len(contender), self.ranking)}"
                reason += f": place {rank} of {len(scores)}, and the best {self.places} went on."
                stops |= dict.fromkeys(contender, Stop(self.step, reason))
        return stops


@dataclass
class Halvings:
    stops: dict[str, Stop] = field(default_factory=dict)
    open: list[Comparison] = field(default_factory=list)
    """Of each contest, the first comparison for which a loss is missing."""
    compared_by: dict[str, dict[int, float]] = field(default_factory=dict)
    """By run and step, the losses that are not a run's own, since they are of the documents that none has seen."""


def decide_halvings(runs: dict[str, PlannedRun]) -> Halvings:
    found = Halvings()
    for contest in find_contests(runs):
        left = contest.contenders
        for step in contest.halving.at_steps:
            comparison = Comparison(step, left, contest.halving.places(len(left)), contest.ranking)
            if comparison.places == len(left):
                break
            rivals = [runs[name].stored for name in comparison.runs]
            losses = _known_losses(rivals, step, contest.ranking)
            if len(losses) < len(comparison.runs):
                found.open.append(comparison)
                break
            common = _on_common_documents(rivals, losses, comparison)
            for name, loss in common.items():
                found.compared_by.setdefault(name, {})[step] = loss
            found.stops |= comparison.losers(losses | common)
            left = [contender for contender in left if contender[0] not in found.stops]
    return found


def announce(comparison: Comparison, runs: list[Path]) -> None:
    """The `halve` stage. It decides nothing that the next plan would not, and makes sure that that plan can."""
    step, rivals = comparison.step, [Inventory(RunSpec.read(run)) for run in runs]
    losses = _known_losses(rivals, step, comparison.ranking)
    if missing := [name for name in comparison.runs if name not in losses]:
        raise no_loss(missing[0], step)
    losses |= _on_common_documents(rivals, losses, comparison)
    stopped = comparison.losers(losses)
    going = [name for name in comparison.runs if name not in stopped and losses[name] < math.inf]
    named = f": {'  '.join(sorted(going, key=lambda name: losses[name]))}" if 0 < len(going) <= 8 else ""
    notify(f"halving at step {step}: {len(going)} of {len(losses)} runs go on{named}")


def no_loss(run: str, step: int) -> UserError:
    return UserError(
        f"halving.at_steps: run {run} has passed step {step} without this evaluation, and its weights of that step are "
        "not kept. Choose a step that was evaluated or is still to come, or leave the run out with `halving: null`"
    )


def loss_at(run: Inventory, step: int, ranking: Ranking = BY_LOSS) -> float | None:
    """Infinite if the run has diverged by then, and None if it is not known yet. What came later does not count."""
    if evaluation := run.evaluations.get((step, "validation")):
        if evaluation.earlier_code and run.kept(step):  # it is about to be made again
            return None
        if ranking.is_task and "lacks" in evaluation.content:
            return None
        require_ranked_figure(evaluation.content, run.spec.claim.ranking)
        return math.inf if (loss := cost(evaluation.content, ranking)) is None else loss
    head = run.chain.head
    return math.inf if run.diverged and (head is None or head.step <= step) else None


def _known_losses(runs: list[Inventory], step: int, ranking: Ranking) -> dict[str, float]:
    return {run.spec.name: loss for run in runs if (loss := loss_at(run, step, ranking)) is not None}


def _on_common_documents(runs: list[Inventory], losses: dict[str, float], comparison: Comparison) -> dict[str, float]:
    finite = [run for run in runs if losses[run.spec.name] < math.inf]
    return losses_on_common_documents(finite, comparison.step, comparison.ranking)


def _score(losses: list[float]) -> Score:
    finite = [loss for loss in losses if loss < math.inf]
    return Score(1 - len(finite) / len(losses), math.fsum(finite) / len(finite) if finite else math.inf)


def _in_words(score: Score, seeds: int, ranking: Ranking) -> str:
    if diverged := round(score.diverged_share * seeds):
        return f"{diverged} of its {seeds} seeds had no finite loss" if seeds > 1 else "it had no finite loss"
    by_bytes = ranking == BY_LOSS.across_tokenizers()
    value = -score.mean_loss if ranking.higher_is_better else score.mean_loss
    what = BY_LOSS if by_bytes else ranking
    figure = f"the mean {what} of its {seeds} seeds" if seeds > 1 else f"its {what}"
    return f"{figure} was {value:.4f}" + " bits per byte" * by_bytes
