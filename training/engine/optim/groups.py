"""Which parameters get which learning rate and weight decay."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from training.errors import UserError
from training.model.structure import trainable
from training.settings.optimizer import Optimizer


class Treatment(NamedTuple):
    rule: int
    """Its place in `optimizer.groups`, from 1; 0 for parameters that no pattern matches."""
    is_spared: bool
    lr_scale: float
    weight_decay: float

    def faster_by(self, factor: float) -> "Treatment":
        """A step's decay is the rate times `weight_decay`, and stays as it was."""
        return self._replace(lr_scale=self.lr_scale * factor, weight_decay=self.weight_decay / factor)


def treatments(model: nn.Module, settings: Optimizer) -> dict[str, Treatment]:
    """For each trained parameter. The first pattern that matches counts."""
    spared, found = undecayed_names(model, settings.no_decay), {}
    for name in trainable(model):
        found[name] = usual = Treatment(0, name in spared, 1.0, 0.0 if name in spared else settings.weight_decay)
        for number, rule in enumerate(settings.groups, 1):
            if fnmatchcase(name, rule.match):
                decay = usual.weight_decay if rule.weight_decay is None else rule.weight_decay
                found[name] = Treatment(number, usual.is_spared, rule.lr_scale, decay)
                break
    for number, rule in enumerate(settings.groups, 1):
        if not any(treatment.rule == number for treatment in found.values()):
            names = list(found)
            has_matches = any(fnmatchcase(name, rule.match) for name in names)
            problem = "only what an earlier one takes" if has_matches else "nothing"
            examples = ", ".join(dict.fromkeys([*names[:3], *names[-2:]]))
            raise UserError(
                f"optimizer.groups: `{rule.match}` matches {problem}; trained parameters are named like {examples}"
            )
    return found


def undecayed_names(model: nn.Module, kinds: Collection[str]) -> set[str]:
    """An output layer that is tied to the embedding counts as an embedding."""
    spared = set()
    for module in model.modules():
        is_norm = "norm" in type(module).__name__.lower()
        for name, parameter in module.named_parameters(recurse=False):
            is_kind = {"bias": name.endswith("bias"), "norm": is_norm, "embedding": isinstance(module, nn.Embedding)}
            if any(is_kind[kind] for kind in kinds):
                spared.add(id(parameter))
    return {name for name, parameter in model.named_parameters() if id(parameter) in spared}
