"""Runs that a release has trained wrongly, or with a default that was. They are trained anew, and the old ones stay."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from training.errors import UserError
from training.plan.code_changes import PROTECTED_DEVICE_SECONDS
from training.plan.faults import WHAT_WAS_WRONG
from training.plan.runs import PlannedRun
from training.run.spec import RunSpec
from training.settings.optimizer import Optimizer
from training.settings.tuning import RATES
from training.store.checkpoints import Checkpoint

KEEP = "`on_code_change: keep` goes on with the stored run, for as long as it is set"


@dataclass
class Corrections:
    superseded: list[Checkpoint] = field(default_factory=list)
    """To be pinned, so that `gc` leaves them."""
    notices: list[str] = field(default_factory=list)


def find_corrections(runs: dict[str, PlannedRun], earlier_files: list[Path]) -> Corrections:
    """`earlier_files` hold the runs of the last plan. The next plan's are these, so each notice is given once."""
    found, left = Corrections(), set[Path]()
    for old in filter(None, map(RunSpec.read_if_sound, earlier_files)):
        if old.faults is not None and old.settings.on_code_change != "keep":
            break  # that plan knew of them
        if old.name not in runs or not (head := old.trajectory.head()):
            continue
        reasons = dict(_reasons(old, runs[old.name]))
        if any(way.lineage in left for way in old.ancestors):
            reasons["got the run that it goes on from wrong"] = KEEP
        if not reasons:
            continue
        new, way_back = runs[old.name].spec, "; ".join(dict.fromkeys(reasons.values()))
        what = f"run {old.name}: an earlier samerun {' and '.join(reasons)}"
        if _place(new) == _place(old):
            if _misread(old, runs[old.name]):
                found.notices.append(f"{what}; the evaluations on it are made again where the weights are kept. {KEEP}")
            continue
        seconds = head.record.device_seconds if head.record else 0
        if new.settings.on_code_change == "protect" and seconds > PROTECTED_DEVICE_SECONDS:
            raise UserError(
                f"{what}, and {seconds / 3600:.1f} device-hours are at stake. `on_code_change: retrain` trains it "
                f"anew and keeps the old run; {way_back}"
            )
        left.add(old.trajectory.lineage)
        found.superseded.append(head)
        found.notices.append(
            f"{what}, so it is trained anew. The old run stays until you delete {head.pin}; {way_back}"
        )
    return found


def _place(spec: RunSpec) -> tuple[object, ...]:
    way = spec.trajectory
    return way.lineage.parts[-2:], way.planned_name(way.steps)


def _misread(old: RunSpec, run: PlannedRun) -> list[str]:
    faulty = {entry.parent.name for each in run.prepared.sources.values() for entry in each.faulty_entries}
    return [
        name
        for name, each in old.data.sources.items()
        if any(Path(entry).parent.name in faulty for entry in each.entries)
    ]


def _reasons(old: RunSpec, run: PlannedRun) -> Iterator[tuple[str, str]]:
    """What was wrong, and how to have the old run all the same."""
    then, now = old.settings, run.spec.settings
    if sources := _misread(old, run):
        yield f"got tokens or the loss mask of source {', '.join(sources)} wrong", KEEP
    if (then.data.batching, now.data.batching) == ("packing", "auto") and now.data.training_batching != "packing":
        yield (
            "cut its examples apart and let them attend to each other",
            "`data.batching: packing` keeps the stored run",
        )
        return
    yield from ((WHAT_WAS_WRONG[fault], KEEP) for fault in run.spec.faults or [])
    if then.optimizer.lr == Optimizer().lr and now.optimizer.lr in RATES.values():
        yield "tuned it at the rate of pretraining", f"`optimizer.lr: {then.optimizer.lr}` keeps the stored run"
    for name in run.prepared.with_other_splits:
        if old.provenance["fingerprints"]["data"].get(name) != run.prepared.sources[name].identity:
            yield f"read all splits of source {name}", "`split: all` keeps the stored run"
    if now.train.flops and now.train.flops == then.train.flops and old.trajectory.steps != run.spec.trajectory.steps:
        yield "miscounted its FLOPs", f"`train: {{flops: null, steps: {old.trajectory.steps}}}` keeps the stored run"
