"""One entry of `objective.rewards`."""

import re
from collections import Counter
from typing import Self

from pydantic import field_validator, model_validator

from training.settings.base import Section
from training.settings.user_code import file_of


class Reward(Section):
    """Scores an answer. The reward that is trained on is the weighted sum of all."""

    function: str
    """`exact_match`, `regex`, or your own as `my/rewards.py:correct`, which is called as TRL calls it."""
    weight: float = 1
    """Its factor in the sum."""
    field: str | None = None
    """For `exact_match`: the record's field that the answer has to equal, apart from white space at its ends."""
    pattern: str | None = None
    """For `regex`: what has to occur in the answer. For `exact_match`: only the last match, or its group, counts."""

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"is no regular expression: {error}") from None
        return pattern

    @model_validator(mode="after")
    def _has_its_keys(self) -> Self:
        if self.function == "exact_match" and not self.field:
            raise ValueError("`exact_match` needs `field`, which holds the right answer")
        if self.function == "regex" and (self.field or not self.pattern):
            raise ValueError("`regex` needs `pattern`, and takes no `field`")
        if self.function not in ("exact_match", "regex") and not file_of(self.function):
            raise ValueError("`function` must be exact_match, regex, or your own as FILE.py:NAME")
        if file_of(self.function) and (self.field or self.pattern):
            raise ValueError("`field` and `pattern` are for the built-in rewards; your own is given all fields")
        return self


def reward_columns(rewards: list[Reward]) -> list[str]:
    """What each is called among the metrics, such as `reward_correct`, `reward_regex` and `reward_regex_2`."""
    columns, uses = [], Counter[str]()
    for name in (reward.function.rpartition(":")[2] for reward in rewards):
        uses[name] += 1
        columns.append(f"reward_{name}" if uses[name] == 1 else f"reward_{name}_{uses[name]}")
    return columns
