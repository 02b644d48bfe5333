"""A stored prompt, with the fields of its record."""

import json
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from training.data.batches.corpus import Span
from training.data.batches.megatron import FileArray
from training.data.batches.shards import read_summary
from training.data.tokenizing.layout import HAS_FIELD
from training.settings.resolved import DataSpec


class Prompt(NamedTuple):
    ids: list[int]
    asked: str | list[dict[str, Any]]
    """Text, or messages."""
    fields: dict[str, Any]

    @property
    def text(self) -> str:
        if isinstance(self.asked, str):
            return self.asked
        return "\n".join(f"{message['role']}: {message['content']}" for message in self.asked)


class Prompts:
    """A field that only some of the training records have is None in the others, as in a table."""

    def __init__(self, data: DataSpec) -> None:
        entries = (entry for name in data.settings.training_sources() for entry in data.sources[name].entries)
        keys = {key for entry in entries for key in read_summary(entry) if key.startswith(HAS_FIELD)}
        self._blank = dict.fromkeys(sorted(key.removeprefix(HAS_FIELD) for key in keys))
        self._lines = lru_cache(maxsize=256)(_line_starts)

    def read(self, document: Span) -> Prompt:
        shard, start, stop = document
        path, number = f"{shard.prefix}.records", shard.file.offsets.count_below(start * shard.file.width)
        starts = self._lines(path)
        line = FileArray(path, "u1", starts[-1]).read(starts[number], starts[number + 1])
        asked, fields = json.loads(line.tobytes())
        return Prompt(shard.file.tokens.read(start, stop - 1).tolist(), asked, self._blank | fields)


def _line_starts(path: str) -> np.ndarray:
    with open(path, "rb") as file:  # noqa: PTH123
        return np.cumsum([0, *map(len, file)])
