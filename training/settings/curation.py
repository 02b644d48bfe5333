"""The settings that take documents out of the data."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from training.settings.base import Section
from training.settings.user_code import built_in_or_own

RULES = ("gopher_quality", "gopher_repetition", "c4_quality", "fineweb_quality")


class Condition(Section):
    """What a field of a record has to be."""

    field: str
    """Its name. It may be nested: `metadata.score`."""
    min: float | None = None
    """The least number that is kept."""
    max: float | None = None
    """The greatest number that is kept."""
    equals: str | bool | int | None = None
    """The one value that is kept."""

    @model_validator(mode="after")
    def _asks_something(self) -> Self:
        if (self.min, self.max, self.equals) == (None, None, None):
            raise ValueError("needs `min`, `max` or `equals`")
        return self


Filter = Annotated[str, built_in_or_own(*RULES, example="my/filters.py:keep")] | Condition


class Dedup(Section):
    """Removes repeated training documents, within and across sources. The first copy stays."""

    method: Literal["exact", "near"] = "near"
    """`exact`: the same text. `near`: also documents that share most of their runs of five words."""
    threshold: Annotated[float, Field(ge=0.5, le=1)] = 0.8
    """For `near`: the least share (Jaccard similarity) of a copy."""

    @model_validator(mode="before")
    @classmethod
    def _from_a_word(cls, values: Any) -> Any:
        return {"method": values} if isinstance(values, str) else values


class Decontaminate(Section):
    """Removes training documents that overlap a validation or test source, or an item of `evaluation.tasks`."""

    ngram: Annotated[int, Field(ge=3, le=100)] = 13
    """So many words in a row are an overlap."""
