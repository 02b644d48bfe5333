"""The `optimizer` section."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from training.settings.base import NonNegative, Positive, Section, Share
from training.settings.user_code import built_in_or_own, file_of

StateDtype = Literal["float32", "bfloat16"]


class Group(Section):
    """Parameters with a rate or a decay of their own."""

    match: str
    """A shell pattern for their names, such as `*embed*`. The first group that matches a parameter takes it."""
    lr_scale: NonNegative = 1
    """Their learning rate, as a multiple of the schedule's."""
    weight_decay: NonNegative | None = None
    """Default: as `weight_decay` and `no_decay` say."""


class Optimizer(Section):
    """How gradients become updates."""

    name: Annotated[str, built_in_or_own("adamw", "muon", "anyprecision", example="my/opt.py:Opt")] = "adamw"
    """`adamw`, `muon`, `anyprecision` (AdamW with low-precision state), or your own class as `my/opt.py:Opt`."""
    backend: Literal["auto", "apex", "torch"] = "auto"
    """For `adamw`: `auto` takes apex's FusedAdam on a GPU where it is installed, and otherwise torch's AdamW."""
    lr: Positive = 6e-4
    """The peak learning rate. For a trained model the default is 5e-5, or 2e-4 with `peft`; for DPO 1e-6, or 1e-5."""
    betas: tuple[Share, Share] = (0.9, 0.95)
    """Decay rates of Adam's first and second moment."""
    eps: Positive = 1e-8
    """Added to the denominator of Adam's update."""
    weight_decay: NonNegative = 0.1
    """Decoupled weight decay."""
    no_decay: list[Literal["bias", "norm", "embedding"]] = Field(default=["bias", "norm", "embedding"])
    """Kinds of parameters without weight decay. `[]` decays everything."""
    groups: list[Group] = Field(default=[])
    """Exceptions by name, such as `[{match: "*embed*", lr_scale: 0.1}]`."""
    momentum: Share = 0.95
    """For `muon`: the momentum of the blocks' matrices."""
    kahan: bool = True
    """For `anyprecision`: carries each update's rounding error over to the next, so that small updates add up."""
    momentum_dtype: StateDtype = "bfloat16"
    """For `anyprecision`: the dtype of the first moment."""
    variance_dtype: StateDtype = "bfloat16"
    """For `anyprecision`: the dtype of the second moment."""
    compensation_dtype: StateDtype = "bfloat16"
    """For `anyprecision`: the dtype of the Kahan compensation."""
    settings: dict[str, JsonValue] = Field(default_factory=dict)
    """For your own class: keyword arguments of its constructor, beside `lr`."""

    legacy_values: ClassVar = {"groups": [], "momentum": 0.95}

    @field_validator("no_decay")
    @classmethod
    def _in_one_order(cls, kinds: list[str]) -> list[str]:
        return sorted(set(kinds))

    @model_validator(mode="after")
    def _has_no_idle_setting(self) -> Self:
        if self.backend == "apex" and self.name != "adamw":
            raise ValueError("`backend: apex` implements only `name: adamw`")
        if self.settings and not self.user_file():
            raise ValueError(f"`settings` is for your own optimizer class; {self.name} has keys of its own")
        if self.name != "muon" and self.momentum != type(self).model_fields["momentum"].default:
            raise ValueError("`momentum` needs `name: muon`; AdamW has `betas`")
        for key in ("kahan", "momentum_dtype", "variance_dtype", "compensation_dtype"):
            if self.name != "anyprecision" and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"`{key}` needs `name: anyprecision`")
        return self

    def user_file(self) -> str | None:
        return file_of(self.name)
