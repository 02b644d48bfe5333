"""Targets that name one run: its folder on the command line, or its model there or in a user's own rule."""

import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from training.errors import UserError
from training.settings.experiment import Experiment

_PATTERN = re.compile(r"results/([^/]+)/runs/([^/]+)(/model)?")
# As an input, it makes Snakemake take the output for a plain file, which not even --forceall deletes.
NO_SUCH_FILE = "results/(not made by this experiment)"


class RunTarget(NamedTuple):
    experiment: str
    run: str
    is_model: bool = False

    @property
    def folder(self) -> str:
        return f"results/{self.experiment}/runs/{self.run}"

    @property
    def model(self) -> str:
        return f"{self.folder}/model"


def run_targets(words: Iterable[str]) -> dict[str, RunTarget]:
    """By the word as it was typed, which may end in a slash."""
    matches = {word: _PATTERN.fullmatch(os.path.relpath(word)) for word in words if word}
    return {word: RunTarget(found[1], found[2], bool(found[3])) for word, found in matches.items() if found}


def require_run(target: RunTarget, experiment: Experiment) -> None:
    if target.experiment != experiment.name:
        raise UserError(
            f"{target.folder}: these settings are those of experiment {experiment.name}; name the other's file with "
            "--configfile"
        )
    if target.run not in experiment.runs:
        raise UserError(f"{target.folder}: there is no run {target.run}; there are {'  '.join(experiment.runs)}")


def mark_stale(dag: Any, output: str) -> None:
    """Snakemake takes an output that exists for current, however many jobs before it have yet to run."""
    dag.forcefiles.add(output)


def mark_current(dag: Any, output: str) -> None:
    """Snakemake would remember that the jobs after it were going to get a new input."""
    dag.forcefiles.discard(output)
    for job in dag.bfs(dag.depending, *(job for job in dag.jobs if output in job.output)):
        dag.reason(job).updated_input_run.clear()
