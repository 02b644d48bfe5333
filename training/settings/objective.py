"""The `objective` section."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, JsonValue, model_validator

from training.settings.base import Count, NonNegative, Positive, Section
from training.settings.rewards import Reward
from training.settings.user_code import built_in_or_own, file_of

# The keys that each objective takes. Any other name is a user's class.
KEYS = {
    "cross_entropy": ("z_loss",),
    "dpo": ("beta",),
    "distill": ("teacher", "teacher_revision", "temperature", "weight"),
    "grpo": (
        *("rewards", "group_size", "max_new_tokens", "temperature", "beta"),
        *("divide_by_spread", "leave_out_cut_off", "sampling_batch_size"),
    ),
}
USER_KEYS = ("settings", "teacher", "teacher_revision")


class Objective(Section):
    """The loss that training lowers and validation measures."""

    name: Annotated[str, built_in_or_own(*KEYS, example="my/loss.py:Loss")] = "cross_entropy"
    """`cross_entropy`, `dpo` on pairs, `distill` from a teacher, `grpo` on prompts, or your `my/loss.py:Loss`."""
    z_loss: NonNegative = 0
    """For `cross_entropy`: adds this times the squared log of the softmax's denominator, which keeps logits small."""
    beta: NonNegative = 0.1
    """For `dpo` and `grpo`: a larger value keeps the model closer to the one that it started from. `grpo` has 0."""
    teacher: str | None = None
    """For `distill` or your own objective: a Hub name or a folder. The teacher must have the run's tokenizer."""
    teacher_revision: str | None = None
    """The branch, tag or commit of a Hub teacher."""
    temperature: Positive = 1
    """The logits are divided by this: under `distill` those of both models, under `grpo` those that are sampled."""
    weight: Positive = Field(default=0.5, le=1)
    """For `distill`: the teacher's share of the loss. The rest is cross-entropy on the text."""
    settings: dict[str, JsonValue] = Field(default_factory=dict)
    """For your own objective: keyword arguments of your class or function."""
    rewards: list[Reward] = Field(default=[])
    """For `grpo`: what scores the answers."""
    group_size: Count = Field(default=8, ge=2)
    """For `grpo`: the answers to each prompt. `train.global_batch_size` counts answers."""
    max_new_tokens: Count = 64
    """For `grpo`: an answer is cut off after this many tokens. With its prompt it must fit `data.sequence_length`."""
    divide_by_spread: bool = False
    """For `grpo`: divide each advantage by the standard deviation of its group's rewards."""
    leave_out_cut_off: bool = False
    """For `grpo`: do not train on answers that were cut off. Their rewards still count in the group's mean."""
    sampling_batch_size: Count | Literal["auto"] = "auto"
    """For `grpo`: the answers that a device samples at once. `auto` is an eighth of a step's, within 16 to 64."""

    legacy_values: ClassVar = {
        "rewards": [],
        "group_size": 8,
        "max_new_tokens": 64,
        "divide_by_spread": False,
        "leave_out_cut_off": False,
        "sampling_batch_size": "auto",
    }

    @model_validator(mode="before")
    @classmethod
    def _has_no_kl_term_unasked(cls, values: Any) -> Any:
        return {"beta": 0} | values if isinstance(values, dict) and values.get("name") == "grpo" else values

    @model_validator(mode="after")
    def _has_no_idle_setting(self) -> Self:
        own = KEYS.get(self.name, USER_KEYS)
        for key, field in type(self).model_fields.items():
            if key not in ("name", *own) and getattr(self, key) != field.get_default(call_default_factory=True):
                raise ValueError(f"`{key}` has no effect on {self.name}, which takes: {', '.join(own)}")
        if (self.name == "distill" or self.teacher_revision) and not self.teacher:
            raise ValueError("needs a `teacher`: a Hub name or a folder")
        if self.name == "dpo" and not self.beta:
            raise ValueError("`beta` must be above 0 for dpo")
        if self.samples and not self.rewards:
            raise ValueError("grpo needs `rewards`, such as [{function: exact_match, field: answer}]")
        if self.sampling_batch_size != "auto" and self.sampling_batch_size % self.group_size:
            raise ValueError(f"`sampling_batch_size` must be a multiple of `group_size` ({self.group_size})")
        return self

    @property
    def samples(self) -> bool:
        """Whether it trains on the model's own answers."""
        return self.name == "grpo"

    @property
    def needs_starting_model(self) -> bool:
        return self.samples and self.beta > 0

    def answers_at_once(self, batch_size: int) -> int:
        """Whole groups. It decides bits, so it cannot follow the number of ranks."""
        wanted = min(max(batch_size // 8, 16), 64) if self.sampling_batch_size == "auto" else self.sampling_batch_size
        return max(wanted // self.group_size, 1) * self.group_size

    def reward_files(self) -> list[str]:
        return list(dict.fromkeys(file for reward in self.rewards if (file := file_of(reward.function))))

    @property
    def is_plain(self) -> bool:
        return self.name == "cross_entropy" and not self.z_loss

    def user_file(self) -> str | None:
        return file_of(self.name)
