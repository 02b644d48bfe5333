"""The settings of a study in the order of their results, and whether a lead is more than noise."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from analysis import summary
from analysis.paired import CONFIDENCE, margin_of_error
from analysis.results import Run
from analysis.text import decimal, listed


@dataclass(frozen=True)
class Candidate:
    """A setting, with the final loss of each seed that finished."""

    label: str
    runs: list[Run]
    losses: list[float]
    sign: int = 1
    """-1 where a higher figure is better."""

    @property
    def mean(self) -> float:
        return statistics.fmean(self.losses)

    @property
    def error(self) -> float:
        """The standard error of the mean. It takes two seeds."""
        return statistics.stdev(self.losses) / math.sqrt(len(self.losses))

    @property
    def interval(self) -> tuple[float, float] | None:
        if len(self.losses) < 2:
            return None
        reach = margin_of_error([(self.error**2, len(self.losses) - 1)])
        return self.mean - reach, self.mean + reach

    def is_clearly_better_than(self, other: "Candidate") -> bool:
        """Welch's test, which allows one setting to be noisier than the other."""
        return self.lead_over(other) > margin_of_error(
            [(each.error**2, len(each.losses) - 1) for each in (self, other)]
        )

    def lead_over(self, other: "Candidate") -> float:
        return self.sign * (other.mean - self.mean)

    @property
    def extreme(self) -> str:
        return "lowest" if self.sign > 0 else "highest"


def rank(settings: dict[str, list[Run]], losses: dict[str, float]) -> list[Candidate]:
    """Best first. A setting with a broken seed counts only if all have one: its other seeds were the lucky ones."""
    found, is_score = [], summary.higher_is_better([group[0] for group in settings.values()])
    for label, group in settings.items():
        by_seed = {run.setting("seed"): run for run in group if run.name in losses}
        if runs := list(by_seed.values()):
            found.append(Candidate(label, runs, [losses[run.name] for run in runs], -1 if is_score else 1))
    sound = [each for each in found if not any(run.is_broken for run in settings[each.label])]
    return sorted(sound or found, key=lambda candidate: candidate.sign * candidate.mean)


def result_of(candidate: Candidate) -> str:
    if not (interval := candidate.interval):
        return f"{decimal(candidate.mean)}, from one seed"
    span = f"{CONFIDENCE:.0%} interval {decimal(interval[0])} to {decimal(interval[1])}"
    return f"{decimal(candidate.mean)}, the mean of {len(candidate.losses)} seeds ({span})"


def lead_of(ranked: list[Candidate]) -> Iterator[str]:
    best, *others = ranked
    if not others:
        return
    lead = f"Its lead of {decimal(best.lead_over(others[0]))} over {others[0].label}"
    tested = [other for other in others if len(other.losses) > 1] if len(best.losses) > 1 else []
    tied = [other.label for other in tested if not best.is_clearly_better_than(other)]
    if not tested or tested[0] is not others[0]:
        yield f"{lead} may be luck: one seed does not show the noise. Sweep the seed to measure it."
    elif others[0].label in tied:
        yield f"{lead} is within the noise between seeds. It would take more seeds to tell them apart."
    else:
        yield f"{lead} is larger than the noise between seeds."
    if tied := [label for label in tied if label != others[0].label]:
        yield f"Its lead over {listed(tied)} is within the noise."
