"""What a call of Snakemake would do for a run, and why, in words."""

from collections import Counter
from pathlib import Path

from training.plan.actions import with_needs
from training.plan.plan import Plan
from training.results.comparison import differences, training_settings, with_picks
from training.settings.run import Settings
from training.store.files import read_checked_json
from training.store.run.spec import RunSpec

_FOLLOWING = {
    "evaluate": "evaluations are missing",
    "export": "the model is not exported",
    "upload": "uploads are missing",
    "track": "W&B is not up to date",
}


def stale_reasons(name: str, settings: Settings, plan: Plan, results: Path) -> list[str]:
    """Empty if nothing is left to do. Causes are found by comparing with the run's published manifest."""
    manifest = read_checked_json(results / "runs" / name / "manifest.json")
    if name not in plan.runs:
        labels = dict.fromkeys(action.label for action in plan.goals)
        first = [f"the rest is known only after this: {label}" for label in labels]
        return (_changed_settings(settings, manifest) if manifest else ["it has no results yet"]) + first
    run = plan.runs[name]
    spec, trajectory = run.spec, run.spec.trajectory
    reasons = []
    if run.lacks_steps:
        reasons.append(f"steps {trajectory.resume_step() + 1:,} to {spec.goal:,} are still to train")
        reasons += _changed_settings(settings, manifest) + _changed_inputs(spec, manifest) if manifest else []
    if not (plan.is_final or spec.halved or run.stored.is_trained or run.stored.diverged):
        reasons.append(f"the rest is known only after this: {plan.goals[0].label}")
    reasons += [notice.removeprefix(f"run {name}: ") for notice in run.notices if not notice.startswith("warning")]
    preparing = Counter(action.label for action in with_needs(run.check.needs))
    reasons += [f"still to do: {label}" + f" ({count} jobs)" * (count > 1) for label, count in preparing.items()]
    stages = {action.stage for action in plan.actions if action.spec and action.spec.name == name}
    reasons += [reason for stage, reason in _FOLLOWING.items() if stage in stages]
    if not reasons and any(action.stage in ("halve", "plots", "report") for action in plan.goals):
        reasons.append("the result files or the report are not up to date")
    return reasons


def _changed_settings(settings: Settings, manifest: dict) -> list[str]:
    """Writing out what an `auto` had come to is no change."""
    written = training_settings(settings.as_written())
    changed = {key for key, *_ in differences(training_settings(with_picks(manifest)), written)} - {"train.sharding"}
    changes = differences(training_settings(manifest["config"]), written)
    return [f"{key} was {before} and is {now}" for key, before, now in changes if key in changed]


def _changed_inputs(spec: RunSpec, manifest: dict) -> list[str]:
    before, now = manifest["fingerprints"], spec.provenance["fingerprints"]
    changed = [f"source {name}" for name, data in now["data"].items() if before["data"].get(name, data) != data]
    changed += ["the tokenizer"] * (before["tokenizer"] != now["tokenizer"])
    changed += ["what curation keeps"] * (before.get("selections") != now.get("selections"))
    return [f"{what} has changed" for what in changed]
