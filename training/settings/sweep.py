"""The `sweep` section: its axes, and the names of the runs that it makes."""

import json
import re
from dataclasses import dataclass
from typing import Any

from training.errors import UserError
from training.fingerprint import fingerprint
from training.settings.base import NAME_PATTERN, NAME_RULE
from training.settings.document import Document
from training.settings.merging import Key, is_formula
from training.settings.overrides import written_values

MIXTURE, DRAW, MOST_DRAWS = "data.mixture", "data.mixture_search", 1000


@dataclass(frozen=True)
class Choice:
    label: Any
    overrides: Document


@dataclass(frozen=True)
class Axis:
    """One key of `sweep`: a setting and its values, or a name for groups of settings that move together."""

    name: str
    choices: list[Choice]
    has_groups: bool

    def applies_to(self, run: Document) -> bool:
        """A run with a mixture of its own takes no drawn one."""
        return DRAW not in self.choices[0].overrides.values or ("data", "mixture") not in _sections(run)

    @property
    def leading_keys(self) -> list[str]:
        """What the report shows the loss against: the first setting that tells all groups apart, or else each one."""
        if not self.has_groups:
            return [self.name]
        groups = [{key: repr(each.value) for key, each in written_values(c.overrides).items()} for c in self.choices]
        keys = list(dict.fromkeys(key for group in groups for key in group))
        telling = [key for key in keys if len({group.get(key) for group in groups}) == len(groups)]
        return [".".join(key) for key in telling[:1] or keys]


def _sections(run: Document) -> set[Key]:
    return {key[:2] for key in written_values(run)}


def take_sweep(document: Document) -> list[Axis]:
    """Removes the section from the document."""
    sweep, where = document.values.pop("sweep", None) or {}, document.place(("sweep",))
    if not isinstance(sweep, dict):
        raise UserError(f"{where}: sweep: should map dotted keys to lists of values")
    places = document.take_places("sweep")
    return [_axis(name, values, {(): where} | places[name]) for name, values in sweep.items()]


def _axis(name: str, values: Any, places: dict[Key, str]) -> Axis:
    where = places[()]
    if "," in name:
        raise UserError(
            f"{where}: sweep: {name}: to move several settings together, name their groups, as in "
            "`size: {small: {KEY: 1, OTHER: 2}, large: {KEY: 3, OTHER: 4}}`"
        )
    if isinstance(values, list) and values:
        return Axis(name, [Choice(value, Document({name: value}, {(): where})) for value in values], has_groups=False)
    if name == MIXTURE and isinstance(values, dict) and "sample" in values:
        count = values["sample"]
        if len(values) > 1 or type(count) is not int or not 0 < count <= MOST_DRAWS:
            raise UserError(f"{where}: sweep.{name}: should be {{sample: N}}, with N from 1 to {MOST_DRAWS}")
        draws = [Choice(number, Document({DRAW: number}, {(): where})) for number in range(1, count + 1)]
        return Axis(name, draws, has_groups=False)
    if not isinstance(values, dict) or not values or is_formula(values):
        raise UserError(f"{where}: sweep.{name}: should be a list of values, or named groups of settings")
    for label, group in values.items():
        if isinstance(group, list):
            raise UserError(f"{where}: sweep.{name}: write the setting as one dotted key, such as {name}.{label}")
        if not isinstance(group, dict):
            raise UserError(f"{where}: sweep.{name}.{label}: should be a group of settings, such as {{seed: 1}}")
    if not re.fullmatch(NAME_PATTERN, name):
        raise UserError(f"{where}: sweep: {name!r}: {NAME_RULE}")
    choices = [
        Choice(label, Document(group, {(): where} | {key[1:]: at for key, at in places.items() if key[:1] == (label,)}))
        for label, group in values.items()
    ]
    return Axis(name, choices, has_groups=True)


def run_name(base: str, axes: list[Axis], point: tuple[Choice, ...]) -> str:
    """Such as `lr=0.0003,seed=1`. It depends on this run's values alone, so it holds when the sweep grows."""
    tails = [axis.name.rpartition(".")[2] for axis in axes]
    labels = [
        f"{tail if tails.count(tail) == 1 else axis.name}={_label(choice.label)}"
        for tail, axis, choice in zip(tails, axes, point, strict=True)
    ]
    return ",".join(labels if labels and base == "main" else [base, *labels])


def _label(value: Any) -> str:
    text = re.sub(r"[^\w.+-]+", "_", value if isinstance(value, str) else json.dumps(value)).strip("_")
    return text if 0 < len(text) <= 40 else f"{text[:32]}_{fingerprint(value)[:6]}"
