"""The `model` and `peft` sections."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from training.settings.base import Count, Natural, Positive, Section, Share
from training.settings.mup import FAMILIES, Mup
from training.settings.user_code import file_of


class Model(Section):
    """The network: built from scratch or pretrained."""

    architecture: str | None = None
    """A transformers model type such as `llama` or `gpt2`, or your own class as `my/net.py:Net`."""
    settings: dict[str, JsonValue] = Field(default_factory=dict)
    """Values of the model's config, such as `hidden_size`. The tokenizer gives vocabulary and special ids."""
    pretrained: str | None = None
    """A Hub name or a folder to start from, instead of `architecture`."""
    revision: str | None = None
    """The branch, tag or commit of a Hub model."""
    attention: Literal["auto", "eager", "sdpa", "flash", "flash3", "cudnn"] = "auto"
    """`auto` takes the fastest that the device, the model and `train.determinism` allow. `flash` is flash-attn 2."""
    sliding_window: Count | None = None
    """A token attends to at most this many tokens. A window of at least the sequence length has no effect."""
    freeze_layers: Natural = 0
    """The first N decoder blocks are not trained."""
    quantization: Literal["8bit", "4bit"] | None = None
    """Holds the pretrained model in bitsandbytes' format. Needs `peft`."""
    balance_experts: bool = True
    """A mixture of experts trains with its architecture's balancing loss, unless its routers are frozen by `peft`."""
    pad_vocabulary_to: Count = 1
    """Rounds the rows of a new or grown embedding up to a multiple of this. 64 suits GPUs."""
    mup: Mup | None = None
    """Makes a learning rate carry over from one width to the next. Default: off."""

    legacy_values: ClassVar = {"balance_experts": True, "mup": None}

    @field_validator("architecture")
    @classmethod
    def _names_a_type_or_class(cls, architecture: str | None) -> str | None:
        if architecture and ".py" in architecture and not file_of(architecture):
            raise ValueError("write your own model as FILE.py:CLASS, such as my/net.py:Net")
        return architecture

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if bool(self.architecture) == bool(self.pretrained):
            raise ValueError("give either `architecture` (from scratch) or `pretrained`, and not both")
        if self.revision and not self.pretrained:
            raise ValueError("`revision` needs `pretrained`")
        if self.quantization and not self.pretrained:
            raise ValueError("`quantization` needs `pretrained`: quantized weights cannot be trained")
        if self.mup and self.architecture not in FAMILIES:
            raise ValueError(
                f"`mup` is for a new model of the families {', '.join(FAMILIES)}, "
                f"and not for {self.architecture or 'a pretrained one'}"
            )
        return self

    def user_file(self) -> str | None:
        return file_of(self.architecture)


class Peft(Section):
    """Trains a small adapter on a frozen model."""

    method: Literal["lora", "llama_adapter"] = "lora"
    """LoRA, or Llama-Adapter (peft's adaption prompt)."""
    rank: Count = 8
    """LoRA: the rank of each update."""
    alpha: Positive = 32
    """LoRA: updates are scaled by alpha / rank."""
    dropout: Share = 0.05
    """LoRA: dropout on the adapter's input."""
    targets: Annotated[list[str], Field(min_length=1)] | None = None
    """LoRA: the layers to adapt, such as `[q_proj, v_proj]` or `[all-linear]`. Default: peft's for the architecture."""
    prompt_length: Count = 10
    """Llama-Adapter: learned prompt tokens per block."""
    layers: Count = 30
    """Llama-Adapter: how many blocks, counted from the last, get a prompt."""
