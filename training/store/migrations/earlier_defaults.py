"""The fingerprints of store formats 1 and 2 had other defaults, and held the memory settings too."""

from collections.abc import Iterator
from itertools import product
from typing import Any

Values = dict[str, Any]


def as_released(train: Values) -> Values:
    defaults = {"cpu_kernels": ("auto", "standard"), "sum_group": ("auto", 1)}
    kept = {key: value for key, value in train.items() if value not in defaults.get(key, ())}
    return kept | ({"determinism": "repeatable"} if train["determinism"] == "auto" else {})


def released_spellings(train: Values, level: str) -> Iterator[tuple[Values, Values]]:
    """Each `train` under which a release may have stored this run, and the values with which it then goes on."""
    levels = dict.fromkeys(["repeatable", level] if train["determinism"] == "auto" else [level])
    for old_level, sharding in product(levels, dict.fromkeys([train["sharding"], "full", "grad_op", "hybrid", "none"])):
        goes_on_with = {"determinism": old_level, "sum_group": 1}
        goes_on_with |= {"cpu_kernels": "standard"} if train["cpu_kernels"] == "auto" else {}
        yield as_released(train | {"determinism": old_level, "sharding": sharding}), goes_on_with
