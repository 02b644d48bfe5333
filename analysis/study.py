"""How the runs of an experiment relate: which settings differ, which runs are repeats, what spoils a comparison."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from analysis.results import Experiment, Run
from analysis.rollbacks import rollbacks_of
from analysis.text import listed, setting_text

T = TypeVar("T")
# Sections that say where and how a run is watched, not what it computes.
INCIDENTAL = ("name", "store", "on_code_change", "resources", "tracking", "upload", "checkpoint", "monitor")
SEED_IN_NAME = re.compile(r"[,_.+-]?\bseed=?\d+|_seed=?\d+")
PALETTE = (
    *("#2563b8", "#e0701a", "#1a9468", "#c8344b", "#7d55c7", "#0f9bb5", "#b58a00", "#cf5fa8", "#7a9a1e", "#8c2d8c"),
    *("#16356e", "#8f4410", "#0c5a40", "#7d1c30", "#472a80", "#6aa5f0", "#f2a65a", "#58c79b", "#f07f8f", "#b49af0"),
)


def differing_settings(experiment: Experiment) -> list[str]:
    """The swept keys, then all others in which runs differ. A section that some runs lack is one key.

    `held_out_as` is the planner's note, and nobody's choice.
    """
    runs, keys = experiment.runs, dict.fromkeys(experiment.swept)
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        parts = key.split(".")
        sections = [".".join(parts[:length]) for length in range(1, len(parts))]
        if parts[0] == "name" or "held_out_as" in parts or any(section in keys for section in sections):
            continue
        lacking = (name for name in sections if not all(isinstance(run.setting(name), dict) for run in runs))
        keys[next(lacking, key)] = None
    return [key for key in keys if len({setting_text(run.setting(key)) for run in runs}) > 1]


def deciding_settings(experiment: Experiment) -> list[str]:
    """The settings that tell runs apart: not the seed, and none that only moves along with earlier ones."""
    keys: list[str] = []
    for key in differing_settings(experiment):
        is_free = key != "seed" and key.partition(".")[0] not in INCIDENTAL
        if is_free and len(alike_in(experiment.runs, [*keys, key])) > len(alike_in(experiment.runs, keys)):
            keys.append(key)
    return keys


def group_by(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def alike_in(runs: list[Run], keys: list[str]) -> list[list[Run]]:
    """Groups of runs of one experiment that agree in these settings."""
    return list(group_by(runs, lambda run: _identity(run, {key: run.setting(key) for key in keys})).values())


def alike_but_for(runs: list[Run], *keys: str) -> list[list[Run]]:
    """Groups of runs that compute the same, were it not for the seed and these settings."""
    free = tuple(f"{key}." for key in {"seed", *INCIDENTAL, *keys})

    def identity(run: Run) -> tuple[str, str]:
        return _identity(run, {key: value for key, value in run.settings.items() if not f"{key}.".startswith(free)})

    return list(group_by(runs, identity).values())


def repeats(runs: list[Run]) -> dict[str, list[Run]]:
    """Groups of runs that compute the same but for the seed, each under a name for all its runs."""
    groups = alike_but_for(runs)
    labels = [shared_name(group) or names(group) for group in groups]
    uses = Counter(labels)
    return {label if uses[label] == 1 else group[0].name: group for label, group in zip(labels, groups, strict=True)}


def _identity(run: Run, settings: dict[str, Any]) -> tuple[str, str]:
    # Each seed of a run with `from` goes on from the same seed of the run before.
    origin = {key: SEED_IN_NAME.sub("", setting_text(settings[key])) for key in ("from", "from.run") if key in settings}
    return run.experiment, setting_text(settings | origin)


def seed_groups(runs: list[Run]) -> dict[str, list[Run]]:
    """The `repeats` that have several seeds."""
    return {label: group for label, group in repeats(runs).items() if len({run.setting("seed") for run in group}) > 1}


def shared_name(runs: list[Run]) -> str:
    """The comma-separated parts that all the names have, seeds aside."""
    parts = [SEED_IN_NAME.sub("", run.manifest["run"]).split(",") for run in runs]
    shared = ",".join(part for part in parts[0] if part and all(part in name for name in parts))
    return "/".join(filter(None, [runs[0].experiment, shared]))


def yardstick(run: Run, ignored: tuple[str, ...]) -> dict[str, str]:
    """What a run's final loss was measured with. Two losses can be compared only if all of it is the same."""
    fingerprints = run.manifest["fingerprints"]
    rewards = [run.setting(f"objective.{key}") for key in ("rewards", "max_new_tokens")]
    if sources := set(run.sources):
        samples = run.setting("evaluation.samples")
        text = [run.setting("data.holdout"), samples, samples and run.setting("data.sequence_length")]
    else:
        sources, text = set(fingerprints["data"]), [run.setting("data.mixture")]
    found = {
        "tokenizer": fingerprints["tokenizer"],
        "data that the loss is measured on": [sorted(fingerprints["data"].get(name, name) for name in sources), text],
        "objective": rewards if run.is_rewarded else run.objective,
    }
    return {name: setting_text(value) for name, value in found.items() if name not in ignored}


def what_spoils_comparing(runs: list[Run], ignored: tuple[str, ...] = ()) -> str:
    """Such as `tokenizer and objective`. Empty if these runs' losses can be compared."""
    found = [yardstick(run, ignored) for run in runs]
    return " and ".join(name for name in (found[0] if found else []) if len({each[name] for each in found}) > 1)


def colours(runs: list[Run]) -> dict[str, str]:
    """A hue per setting and a shade of it per seed; a hue per run if there is only one setting."""
    groups = alike_but_for(runs)
    if len(groups) == 1:
        groups = [[run] for run in runs]
    return {
        run.name: _lighten(PALETTE[hue % len(PALETTE)], 0.6 * shade / len(group))
        for hue, group in enumerate(groups)
        for shade, run in enumerate(group)
    }


def _lighten(colour: str, amount: float) -> str:
    return "#" + bytes(round(channel + (255 - channel) * amount) for channel in bytes.fromhex(colour[1:])).hex()


def notices(runs: list[Run]) -> list[str]:
    """What a reader should know before trusting the figures."""
    found = [
        f"{run.name} {run.state} at step {run.manifest['step']:,}. {run.manifest['message'] or ''}".strip()
        for run in runs
        if run.state in ("diverged", "failed")
    ]
    if blown_up := [run for run in runs if run.fate == "blew up"]:
        found.append(f"{names(blown_up)} blew up: the training loss ended higher than it began.")
    found += [rollback.in_words(run) for run in runs for rollback in rollbacks_of(run)]
    for warning in dict.fromkeys(warning for run in runs for warning in run.manifest["warnings"]):
        affected = [run for run in runs if warning in run.manifest["warnings"]]
        found.append(warning if len(affected) == len(runs) else f"{names(affected)}: {warning}")
    return found + _environment_differences([run for run in runs if run.manifest["packages"]])


def _environment_differences(runs: list[Run]) -> list[str]:
    splits = {"hardware": group_by(runs, lambda run: hardware(run) or "unknown")}
    for package in sorted({package for run in runs for package in run.manifest["packages"]}):
        splits[package] = group_by(runs, partial(_version, package))
    return [
        f"The runs differ in {subject}: " + "; ".join(f"{value} ({names(group)})" for value, group in groups.items())
        for subject, groups in splits.items()
        if len(groups) > 1
    ]


def _version(package: str, run: Run) -> str:
    return run.manifest["packages"].get(package, "absent")


def hardware(run: Run) -> str | None:
    return run.manifest["hardware"].get("name") or run.manifest["hardware"].get("device")


def names(runs: list[Run]) -> str:
    return listed([run.name for run in runs])
