"""Finds the stored run that other settings stand for, although its fingerprint is not theirs.

A run that began with `precision: auto` and got fp32 is the run that `precision: fp32` asks for. A stored run whose
fingerprint holds another version's defaults, or memory settings, is found in the same way.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any

from training.fingerprint import fingerprint
from training.plan.identity import training_identity, without_rounding, written_identity
from training.plan.prepared import Prepared
from training.settings.resolved import DECIDED_AT_START
from training.store.attempts import Job
from training.store.backends import read_backends
from training.store.files import names_in
from training.store.migrations.earlier_defaults import released_spellings
from training.store.trajectory import Trajectory

Identity = dict[str, Any]
TrajectoryIn = Callable[[Path], Trajectory]


@dataclass(frozen=True)
class Family:
    """The folder of all lineages with the same settings and inputs."""

    folder: Path
    needs: dict[str, Any] = field(default_factory=dict)
    """What its first start must have decided for it to be the run that is asked for."""
    train: dict[str, Any] = field(default_factory=dict)
    """The values of `train` with which its runs go on."""


class FamilyFinder:
    def __init__(self, runs: Path) -> None:
        self._runs = runs
        self._others: dict[str, list[Family]] = {}

    def find(self, run: Prepared, faults: list[str], origin: Any, trajectory_in: TrajectoryIn) -> Family:
        """The settings' own family, unless this very run has begun in another."""

        progress, written = partial(progress_in, run=run, trajectory_in=trajectory_in), written_identity(run, faults)
        own = Family(self._runs / fingerprint(training_identity(written, run.engine.determinism), origin))
        key = fingerprint(written, origin)
        if key not in self._others:
            if own.folder.name in self._stored and progress(own)[0]:
                return own
            variants = _variants(written, run.engine.determinism) if self._stored else []
            named = ((fingerprint(identity, origin), needs, train) for identity, needs, train in variants)
            self._others[key] = [Family(self._runs / name, *rest) for name, *rest in named if name in self._stored]
        others = [family for family in self._others[key] if family.folder != own.folder]
        return max([own, *others], key=progress) if others else own

    @cached_property
    def _stored(self) -> set[str]:
        return set(names_in(self._runs))


def progress_in(family: Family, run: Prepared, trajectory_in: TrajectoryIn) -> tuple[bool, int]:
    lineages = [family.folder / name for name in names_in(family.folder) if "." not in name]
    suitable = [each for each in lineages if _has_decided(each, run.settings.resources.device, family.needs)]
    return max((_progress(trajectory_in(lineage)) for lineage in suitable), default=(False, 0))


def _variants(written: Identity, level: str) -> Iterator[tuple[Identity, dict[str, Any], dict[str, Any]]]:
    """Each identity that the run may be stored under, with the `needs` and `train` of that family. Nearest first."""
    train = written["train"]
    values = {name: written[section][key] for name, (section, key) in DECIDED_AT_START.items()}
    spelled_out = {name: value for name, value in values.items() if value != "auto"}
    recomputing = train["activation_checkpointing"]
    for were_auto, checkpointing in product(
        product((False, True), repeat=len(spelled_out)), dict.fromkeys([recomputing, False, True, "selective"])
    ):
        needs = {
            name: value for (name, value), was_auto in zip(spelled_out.items(), were_auto, strict=True) if was_auto
        }
        earlier = _with(written, "train", activation_checkpointing=checkpointing)
        for name in needs:
            section, key = DECIDED_AT_START[name]
            earlier = _with(earlier, section, **{key: "auto"})
        # The compiler fuses a block differently around `selective`.
        if (checkpointing == "selective") != (recomputing == "selective") and needs.setdefault("compile", False):
            continue
        yield training_identity(earlier, level), needs, {}
        for released, goes_on_with in released_spellings(earlier["train"], level):
            yield earlier | {"train": without_rounding(released)}, needs, goes_on_with


def _with(identity: Identity, section: str, **values: Any) -> Identity:
    return identity | {section: identity[section] | values}


def _has_decided(lineage: Path, device: str, needs: dict[str, Any]) -> bool:
    return not needs or needs.items() <= (read_backends(lineage, device) or {}).items()


def _progress(trajectory: Trajectory) -> tuple[bool, int]:
    """Whether the run has a job of its own there, and how many of its steps are stored."""
    job, head = Job.of(trajectory), trajectory.head()
    steps = head.step - trajectory.start if head else 0
    return bool(job.submission or job.attempts()) and bool(steps or not job.failure.exists()), steps
