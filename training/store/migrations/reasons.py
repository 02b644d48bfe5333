"""Says why a run that a release has stored is stale although its settings are the same."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from training.settings.data import Source
from training.settings.optimizer import Optimizer
from training.settings.tuning import RATES
from training.store.migrations.faults import WHAT_WAS_WRONG
from training.store.migrations.misread_tokens import CONVERSATIONS, FIELDS_AND_MARKERS, replacement_of

if TYPE_CHECKING:
    from training.store.run.spec import RunSpec

KEEP = "`on_code_change: keep` goes on with the stored run, for as long as it is set"
IsOneSplit = Callable[[str, Source], bool]


def corrected_runs(
    earlier: Iterator["RunSpec"], now: dict[str, "RunSpec"], is_one_split: IsOneSplit
) -> Iterator[tuple["RunSpec", str, str]]:
    """Of the runs of the plan before, each that is replaced, with what was wrong and how to have it all the same."""
    replaced = set[Path]()
    for old in earlier:
        if old.faults is not None and old.settings.on_code_change != "keep":
            return  # that plan knew of the corrections
        if old.name not in now or _place(old) == _place(now[old.name]) or not old.trajectory.head():
            continue
        reasons = dict(_reasons(old, now[old.name], is_one_split))
        if any(ancestor.lineage in replaced for ancestor in old.ancestors):
            reasons["got the run that it goes on from wrong"] = KEEP
        if reasons:
            replaced.add(old.trajectory.lineage)
            yield old, f"an earlier samerun {' and '.join(reasons)}", "; ".join(dict.fromkeys(reasons.values()))


def _place(spec: "RunSpec") -> tuple[object, ...]:
    return spec.trajectory.lineage.parts[-2:], spec.trajectory.planned_name(spec.trajectory.steps)


def _reasons(old: "RunSpec", new: "RunSpec", is_one_split: IsOneSplit) -> Iterator[tuple[str, str]]:
    then, now = old.settings, new.settings
    used = {entry.parent.name for entry in new.data.entries()}
    for name, source in old.data.sources.items():
        versions = (CONVERSATIONS, FIELDS_AND_MARKERS)
        if any(replacement_of(Path(entry), each).parent.name in used for entry in source.entries for each in versions):
            yield f"may have got tokens or the loss mask of source {name} wrong", KEEP
    if any(source.held_out_as for source in now.data.sources.values()):
        yield "validated it on records that the run before had learned", "`from.same_holdout: false` keeps it"
    if (then.data.batching, now.data.batching) == ("packing", "auto") and now.data.training_batching != "packing":
        yield "cut its examples apart and let them attend to each other", "`data.batching: packing` keeps it"
        return
    yield from ((WHAT_WAS_WRONG[fault], KEEP) for fault in new.faults or [])
    if then.optimizer.lr == Optimizer().lr and now.optimizer.lr in RATES.values():
        yield "tuned it at the rate of pretraining", f"`optimizer.lr: {then.optimizer.lr}` keeps it"
    for name, identity in new.provenance["fingerprints"]["data"].items():
        if old.provenance["fingerprints"]["data"].get(name) != identity and is_one_split(name, now.data.sources[name]):
            yield f"read all splits of source {name}", "`split: all` keeps it"
    if now.train.flops and now.train.flops == then.train.flops and old.trajectory.steps != new.trajectory.steps:
        yield "miscounted its FLOPs", f"`train.steps: {old.trajectory.steps}` in place of `flops` keeps it"
