"""The report's headline: which setting is best, and how sure that is."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from analysis import study, summary
from analysis.candidates import Candidate, lead_of, rank, result_of
from analysis.equal_tokens import at_equal_tokens, differ_in_length
from analysis.results import Experiment, Run
from analysis.scaling import Fit
from analysis.text import compact, counted, decimal, is_number, listed, scientific, short_setting

# A longer run nearly always wins, so that the longest one does is no reason to widen a grid.
LENGTHS = ("train.steps", "train.epochs", "train.tokens", "train.tokens_per_parameter", "train.flops")
NOTABLY_MORE_FLOPS = 1.1


@dataclass(frozen=True)
class Conclusion:
    headline: str
    remarks: list[str]
    ranked: list[Candidate] = field(default_factory=list)
    """Best first, if all can be compared."""


def conclude(experiment: Experiment, law: Fit | None = None) -> Conclusion:
    runs = summary.rivals(experiment.runs)
    found = _best_setting(replace(experiment, runs=runs), has_law=bool(law))
    if law:
        headline, *larger = _best_sizes(law)
        return replace(found, headline=headline, remarks=[*larger, found.headline, *found.remarks])
    if earlier := [run for run in experiment.runs if not run.is_rewarded and len(runs) < len(experiment.runs)]:
        return replace(found, remarks=[*found.remarks, f"Not ranked, having no reward: {study.names(earlier)}."])
    return found


def _best_setting(experiment: Experiment, *, has_law: bool) -> Conclusion:
    kind, losses = summary.results_of(experiment.runs)
    settings = study.repeats(experiment.runs)
    ranked = rank(settings, losses)
    left_out = list(_left_out(settings, ranked, losses))
    if not ranked:
        return Conclusion("No run has a final result, so there is no best setting.", left_out)
    ignored, firsts = summary.independent_of(kind, experiment.runs), [candidate.runs[0] for candidate in ranked]
    if spoiler := study.what_spoils_comparing(firsts, ignored):
        headline = f"There is no single best setting, because the runs differ in the {spoiler}."
        return Conclusion(headline, [*_winners_of_groups(ranked, ignored, kind), *left_out])
    is_length_studied = has_law or (not firsts[0].experiment and set(experiment.swept) & set(LENGTHS))
    if differ_in_length(firsts) and not is_length_studied:
        headline, *remarks = _at_equal_tokens(ranked, kind)
        return Conclusion(headline, [*remarks, *left_out])
    best, *behind = [ranked[0], *(candidate for candidate in ranked if candidate.losses != ranked[0].losses)]
    equals = [candidate for candidate in ranked if candidate.losses == best.losses]
    headline, *remarks = _verdict(ranked, kind) if len(settings) > 1 else [f"The {kind} is {result_of(best)}."]
    remarks += [*_cost([best, *behind]), *_start(best, kind), *_edges(experiment, equals, of_sizes=not has_law)]
    remarks += _best_rates(ranked)
    if kind not in summary.UNVALIDATED and losses != summary.final_losses(experiment.runs, kind):
        remarks.append(
            "The runs have trained on different validation documents, so they are ranked on those that none has. "
            "The table has each run's own figure."
        )
    elif "/" not in kind and best.sign > 0:
        remarks += _sources([best, *behind], kind)
    return Conclusion(headline, [*remarks, *_about_the_figure(experiment, kind), *left_out], ranked)


def _verdict(ranked: list[Candidate], kind: str) -> Iterator[str]:
    best = ranked[0]
    if equals := [candidate.label for candidate in ranked[1:] if candidate.losses == best.losses]:
        yield f"{best.label} shares the {best.extreme} {kind}: {result_of(best)}."
        yield f"It is exactly that of {listed(equals)}."
    elif ranked[1:]:
        yield f"{best.label} has the {best.extreme} {kind}: {result_of(best)}."
    else:
        yield f"{best.label} is the only setting that can be ranked. Its {kind} is {result_of(best)}."
    yield from lead_of([best, *(candidate for candidate in ranked if candidate.losses != best.losses)])


def _best_sizes(law: Fit) -> Iterator[str]:
    """As `samerun fit` has them."""
    smallest, largest = law.points.parameters.min(), law.points.parameters.max()
    for factor, flops in law.budgets.items():
        best, intervals = law.best_for(flops), law.intervals_for(flops)
        size, tokens, loss = (
            "{} ({} to {})".format(*map(write, (best[name], *intervals[name])))
            for name, write in {"parameters": compact, "tokens": compact, "loss": "{:.3g}".format}.items()
        )
        budget = f"{factor} times that budget" if factor > 1 else f"the costliest run's {scientific(flops)} FLOPs"
        beyond = "" if smallest <= best["parameters"] <= largest else " No model of that size was trained."
        yield f"For {budget}, the law's best is {size} parameters on {tokens} tokens, for a loss of {loss}.{beyond}"
    yield "The ranges are 95% intervals." + " The runs do not show where the loss levels off." * bool(law.at_bound("E"))


def _at_equal_tokens(ranked: list[Candidate], kind: str) -> Iterator[str]:
    """A longer run nearly always ends better, which says nothing of its other settings."""
    level = at_equal_tokens([run for candidate in ranked for run in candidate.runs], kind)
    if level.losses:
        even = rank({candidate.label: candidate.runs for candidate in ranked}, level.losses)
        if level.kind != kind:  # whatever they are ranked by otherwise, a lower loss is better
            even = sorted((replace(each, sign=1) for each in even), key=lambda each: each.mean)
        headline, *remarks = _verdict(even, level.kind)
        yield f"At equal tokens ({compact(level.tokens)}), {headline}"
        yield from remarks
    else:
        yield "There is no single best setting, because the runs differ in length and have no evaluation in common."
    ends = {each.label: (each.runs[0].manifest["step"], summary.tokens(each.runs[0])) for each in ranked}
    lengths = [f"{name} {counted(steps, 'step')} ({compact(tokens)} tokens)" for name, (steps, tokens) in ends.items()]
    yield f"The runs differ in length: {listed(lengths, 6)}."
    if level.losses and level.kind != kind:
        yield "They have no evaluation in common, so this is the mean over the last tenth of those tokens."
    if level.losses:
        yield "A longer run's learning rate may not have decayed by then, which counts against it."
    yield f"At their own ends, {next(_verdict(ranked, kind))}"


def _cost(ranked: list[Candidate]) -> Iterator[str]:
    cost, *others = (summary.flops(candidate.runs[0]) for candidate in ranked[:2])
    if others and cost > NOTABLY_MORE_FLOPS * others[0] > 0 and not ranked[0].runs[0].is_rewarded:
        yield f"It took {cost / others[0]:.1f} times the FLOPs of {ranked[1].label}."


def _start(best: Candidate, kind: str) -> Iterator[str]:
    """A reward means little without the one that the model had to begin with."""
    before = [summary.curve_of(run, kind).get(0) for run in best.runs]
    if best.runs[0].is_rewarded and None not in before:
        yield f"Before its first step it was {decimal(statistics.fmean(before))}."


def _about_the_figure(experiment: Experiment, kind: str) -> Iterator[str]:
    if kind == summary.BITS_PER_BYTE and summary.are_compared_by_bytes(experiment.runs):
        yield "The runs differ in their tokenizer, so their losses per token cannot be compared."
    if kind == summary.CROSS_ENTROPY:
        yield "The runs differ in their objective, so they are ranked by the cross-entropy, not by the loss."
    if kind in summary.UNVALIDATED:
        yield "Nothing was validated, so this is the figure of one last batch. Set `data.holdout` to do better."
    elif averaged := rank(study.repeats(experiment.runs), summary.final_losses(experiment.runs, kind, averaged=True)):
        yield f"With averaged weights (train.ema), {averaged[0].label} does best: {result_of(averaged[0])}."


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


def _edges(experiment: Experiment, winners: list[Candidate], *, of_sizes: bool) -> Iterator[str]:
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
        if not of_sizes and len({run.manifest["parameters"] for run in neighbours}) > 1:
            continue  # a law says what size is worth its cost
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
            yield " ".join([f"{group[0].label} {verdict}: {result_of(group[0])}.", *lead_of(group)])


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
