"""The `objective` section."""

from typing import Self

from pydantic import Field, JsonValue, field_validator, model_validator

from training.settings.base import NonNegative, Positive, Section
from training.settings.model import file_of

# The keys that each objective takes. Any other name is a user's class.
KEYS = {
    "cross_entropy": ("z_loss",),
    "dpo": ("beta",),
    "distill": ("teacher", "teacher_revision", "temperature", "weight"),
}
USER_KEYS = ("settings", "teacher", "teacher_revision")


class Objective(Section):
    """The loss that training lowers and validation measures."""

    name: str = "cross_entropy"
    """`cross_entropy`, `dpo` on preference pairs, `distill` from a teacher, or your own as `my/loss.py:Loss`."""
    z_loss: NonNegative = 0
    """For `cross_entropy`: adds this times the squared log of the softmax's denominator, which keeps logits small."""
    beta: Positive = 0.1
    """For `dpo`: a larger value keeps the model closer to the one that it started from."""
    teacher: str | None = None
    """For `distill` or your own objective: a Hub name or a folder. The teacher must have the run's tokenizer."""
    teacher_revision: str | None = None
    """The branch, tag or commit of a Hub teacher."""
    temperature: Positive = 1
    """For `distill`: both models' logits are divided by this before they are compared."""
    weight: Positive = Field(default=0.5, le=1)
    """For `distill`: the teacher's share of the loss. The rest is cross-entropy on the text."""
    settings: dict[str, JsonValue] = Field(default_factory=dict)
    """For your own objective: keyword arguments of your class or function."""

    @field_validator("name")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in KEYS and not file_of(name):
            raise ValueError(f"must be {', '.join(KEYS)}, or your own as FILE.py:NAME")
        return name

    @model_validator(mode="after")
    def _has_no_idle_setting(self) -> Self:
        own = KEYS.get(self.name, USER_KEYS)
        for key, field in type(self).model_fields.items():
            if key not in ("name", *own) and getattr(self, key) != field.get_default(call_default_factory=True):
                raise ValueError(f"`{key}` has no effect on {self.name}, which takes: {', '.join(own)}")
        if (self.name == "distill" or self.teacher_revision) and not self.teacher:
            raise ValueError("needs a `teacher`: a Hub name or a folder")
        return self

    @property
    def is_plain(self) -> bool:
        return self.name == "cross_entropy" and not self.z_loss

    def user_file(self) -> str | None:
        return file_of(self.name)
