"""Targets that name one run: its folder, or its model or a table in there."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from training.errors import UserError
from training.settings.experiment import Experiment

_PATTERN = re.compile(r"results/([^/]+)/runs/([^/]+)(?:/(model|metrics\.csv|evaluations\.csv|manifest\.json))?")


class RunTarget(NamedTuple):
    experiment: str
    run: str
    file: str | None = None

    @property
    def folder(self) -> str:
        return f"results/{self.experiment}/runs/{self.run}"

    def require_in(self, experiment: Experiment) -> None:
        if self.experiment != experiment.name:
            raise UserError(
                f"{self.folder}: these settings are those of experiment {experiment.name}; name the other's file with "
                "--configfile"
            )
        if self.run not in experiment.runs:
            raise UserError(f"{self.folder}: there is no run {self.run}; there are {'  '.join(experiment.runs)}")


def run_targets(words: Iterable[str]) -> dict[str, RunTarget]:
    """By the word as it was typed, which may end in a slash."""
    matches = {word: _PATTERN.fullmatch(os.path.relpath(word)) for word in words if word}
    return {word: RunTarget(*found.groups()) for word, found in matches.items() if found}
