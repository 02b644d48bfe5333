"""Hashes the input files that are new or touched."""

from pathlib import Path

from training.store.hashes import Hashes
from training.store.store import Store


def run(store: Path, paths: list[str]) -> None:
    Hashes(Store(store)).update(paths)
