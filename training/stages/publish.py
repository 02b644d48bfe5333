"""Writes the result files of all runs under their fixed names."""

from pathlib import Path

from training.results.files import publish
from training.spec import RunSpec


def run(runs: list[Path], swept: list[str]) -> None:
    publish([RunSpec.read(run) for run in runs], swept)
