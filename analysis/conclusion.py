"""The report's headline: which setting is best, and how sure that is."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from analysis import study, summary
from analysis.paired import CONFIDENCE, margin_of_error
from analysis.results import Experiment, Run
from analysis.text import counted, decimal, is_number, listed, short_setting

# A longer run nearly always wins, so that the longest one does is no reason to widen a grid.
LENGTHS = ("train.steps", "train.epochs", "train.tokens", "train.tokens_per_parameter", "train.flops")
NOTABLY_MORE_FLOPS = 1.1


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


@dataclass(frozen=True)
class Conclusion:
    headline: str
    remarks: list[str]
    ranked: list[Candidate] = field(default_factory=list)
    """Best first, if all can be compared."""


def conclude(experiment: Experiment) -> Conclusion:
    kind, losses = summary.results_of(experiment.runs)
    settings = study.repeats(experiment.runs)
    ranked = _candidates(settings, losses)
    left_out = list(_left_out(settings, ranked, losses))
    if not ranked:
        return Conclusion("No run has a final loss, so there is no best setting.", left_out)
    ignored = summary.independent_of(kind, experiment.runs)
    if spoiler := study.what_spoils_comparing([candidate.runs[0] for candidate in ranked], ignored):
        headline = f"There is no single best setting, because the runs differ in the {spoiler}."
        return Conclusion(headline, [*_winners_of_groups(ranked, ignored, kind), *left_out])
    best = ranked[0]
    equals = [candidate for candidate in ranked if candidate.losses == best.losses]
    behind = [candidate for candidate in ranked if candidate.losses != best.losses]
    remarks = [*_lead([best, *behind]), *_edges(experiment, equals)]
    if len(settings) == 1:
        headline = f"The {kind} is {_result(best)}."
    elif len(equals) > 1:
        headline = f"{best.label} shares the {best.extreme} {kind}: {_result(best)}."
        remarks.insert(0, f"It is exactly that of {listed([candidate.label for candidate in equals[1:]])}.")
    elif len(ranked) > 1:
        headline = f"{best.label} has the {best.extreme} {kind}: {_result(best)}."
    else:
        headline = f"{best.label} is the only setting that can be ranked. Its {kind} is {_result(best)}."
    remarks += _best_rates(ranked)
    if kind != summary.TRAINING_LOSS and losses != summary.final_losses(experiment.runs, kind):
        remarks.append(
            "The runs have trained on different validation documents, so they are ranked on those that none has. "
            "The table has each run's own figure."
        )
    elif "/" not in kind and best.sign > 0:
        remarks += _sources([best, *behind], kind)
    if kind == summary.BITS_PER_BYTE and summary.are_compared_by_bytes(experiment.runs):
        remarks.append("The runs differ in their tokenizer, so their losses per token cannot be compared.")
    if kind == summary.CROSS_ENTROPY:
        remarks.append("The runs differ in their objective, so they are ranked by the cross-entropy, not by the loss.")
    if kind == summary.TRAINING_LOSS:
        remarks.append("Nothing was validated, so this is the loss of one last batch. Set data.holdout to do better.")
    elif averaged := _candidates(settings, summary.final_losses(experiment.runs, kind, averaged=True)):
        remarks.append(f"With averaged weights (train.ema), {averaged[0].label} does best: {_result(averaged[0])}.")
    return Conclusion(headline, [*remarks, *left_out], ranked)


def _candidates(settings: dict[str, list[Run]], losses: dict[str, float]) -> list[Candidate]:
    """Best first. A setting with a broken seed counts only if all have one: its other seeds were the lucky ones."""
    found, is_score = [], summary.ranking_of([group[0] for group in settings.values()]).get("higher_is_better")
    for label, group in settings.items():
        by_seed = {run.setting("seed"): run for run in group if run.name in losses}
        if runs := list(by_seed.values()):
            found.append(Candidate(label, runs, [losses[run.name] for run in runs], -1 if is_score else 1))
    sound = [each for each in found if not any(run.is_broken for run in settings[each.label])]
    return sorted(sound or found, key=lambda candidate: candidate.sign * candidate.mean)


def _result(candidate: Candidate) -> str:
    if not (interval := candidate.interval):
        return f"{decimal(candidate.mean)}, from one seed"
    span = f"{CONFIDENCE:.0%} interval {decimal(interval[0])} to {decimal(interval[1])}"
    return f"{decimal(candidate.mean)}, the mean of {len(candidate.losses)} seeds ({span})"


def _lead(ranked: list[Candidate]) -> Iterator[str]:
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
    cost, other_cost = (summary.flops(candidate.runs[0]) for candidate in ranked[:2])
    if cost > NOTABLY_MORE_FLOPS * other_cost > 0:
        yield f"It took {cost / other_cost:.1f} times the FLOPs of {others[0].label}."


def _best_rates(ranked: list[Candidate]) -> Iterator[str]:
    """For a sweep over width and rate. Runs with muP and without are told apart."""

    def width(run: Run) -> Any:
        return run.setting("model.settings.hidden_size") or run.setting("model.settings.n_embd") or 0

    for mup, alike in study.group_by(ranked, lambda each: bool(each.runs[0].setting("model.mup"))).items():
        by_width = study.group_by(alike, lambda each: width(each.runs[0]))
        rates = {size: [each.runs[0].setting("optimizer.lr") for each in by_width[size]] for size in sorted(by_width)}
        if len(rates := {size: tried for size, tried in rates.items() if len(set(tried)) > 1}) > 1:
            best = ", ".join(f"{tried[0]:g} at width {size}" for size, tried in rates.items())
            yield f"The best learning rate{' under muP' * mup} is {best}."


def _sources(ranked: list[Candidate], kind: str) -> Iterator[str]:
    """The mean can hide that one source has got worse."""
    tables = [[summary.final_by_source(run, kind) for run in candidate.runs] for candidate in ranked]
    means = [{source: statistics.fmean(each[source] for each in seeds) for source in seeds[0]} for seeds in tables]
    if means[0]:
        yield f"Its sources count equally: {', '.join(f'{name} {decimal(loss)}' for name, loss in means[0].items())}."
    for source, own in means[0].items():
        loss, label = min((each.get(source, math.inf), other.label) for each, other in zip(means, ranked, strict=True))
        if loss < own:
            yield f"On {source}, {label} does better: {decimal(loss)}."


def _edges(experiment: Experiment, winners: list[Candidate]) -> Iterator[str]:
    """A value counts as tried even if its runs diverged or were halved. A key in which winners differ has no effect."""
    keys, winner = study.deciding_settings(experiment), winners[0].runs[0]
    for key in keys:
        if any(other.runs[0].setting(key) != winner.setting(key) for other in winners):
            continue
        groups = study.alike_in(experiment.runs, [other for other in keys if other != key])
        neighbours = next(group for group in groups if any(run is winner for run in group))
        value, tried = winner.setting(key), [run.setting(key) for run in neighbours]
        if key in LENGTHS or not all(map(is_number, tried)) or len(set(tried)) < 2:
            continue
        edge = f"Its {key}, {short_setting(value)}, lies at the edge of the grid"
        if value == max(tried):
            yield f"{edge}: a higher value may be better still."
        elif value == min(tried) != 0:
            yield f"{edge}: a lower value may be better still."


def _winners_of_groups(ranked: list[Candidate], ignored: tuple[str, ...], kind: str) -> Iterator[str]:
    """The best of each group of settings whose losses can be compared."""
    for group in study.group_by(ranked, lambda each: tuple(study.yardstick(each.runs[0], ignored).values())).values():
        if len(group) > 1:
            others = listed([candidate.label for candidate in group[1:]])
            verdict = f"has a {'lower' if group[0].sign > 0 else 'higher'} {kind} than {others}"
            yield " ".join([f"{group[0].label} {verdict}: {_result(group[0])}.", *_lead(group)])


def _left_out(settings: dict[str, list[Run]], ranked: list[Candidate], losses: dict[str, float]) -> Iterator[str]:
    labels = {candidate.label for candidate in ranked}
    broken = [label for label, group in settings.items() if any(run.is_broken for run in group)]
    if unranked := [label for label in broken if label not in labels]:
        yield f"Not ranked, because at least one seed diverged or blew up: {listed(unranked)}."
    if lucky := [label for label in broken if label in labels]:
        yield f"Seeds that diverged or blew up are left out, so the result is too good for {listed(lucky)}."
    if halved := [label for label, group in settings.items() if any(run.state == "halved" for run in group)]:
        yield f"Stopped early by halving, and so not ranked: {listed(halved)}."
    runs = [run for group in settings.values() for run in group]
    if missing := [run for run in runs if run.name not in losses and not run.is_broken and run.state != "halved"]:
        yield f"This may change: there is no final loss for {counted(len(missing), 'run')} ({study.names(missing)})."
