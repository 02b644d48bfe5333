"""A ref is a small file that names a run's newest checkpoint, as a git branch names a commit. Nothing else moves."""

from pathlib import Path

from pydantic import BaseModel

from training.store.files import read_checked


class Fork(BaseModel, frozen=True):
    """Checkpoints that a run has left, because their steps were trained again and came out with other bits."""

    head: str
    first_step: int


class Ref(BaseModel, frozen=True):
    head: str
    forks: list[Fork] = []

    @classmethod
    def read(cls, file: Path) -> "Ref | None":
        return read_checked(cls, file)
