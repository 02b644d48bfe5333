"""The `train` section, and the combinations of sections that cannot work."""

import math
from itertools import pairwise
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from training.settings.base import Count, Natural, Positive, Section
from training.settings.model import Model, Peft
from training.settings.optimizer import Optimizer

Precision = Literal["fp32", "bf16-mixed", "bf16-true", "fp16-mixed"]
Determinism = Literal["exact", "repeatable", "fast"]
CpuKernels = Literal["standard", "onednn"]


class Train(Section):
    """How long a run is and how each step is computed."""

    steps: Count | None = None
    """Stop after this many updates. If several lengths are given, the first one reached ends the run."""
    epochs: Positive | None = None
    """Stop after this many passes over the training data."""
    tokens: Count | None = None
    """Stop after this many tokens."""
    tokens_per_parameter: Positive | None = None
    """Stop after this many tokens for each of the model's parameters, the embeddings included."""
    flops: Positive | None = None
    """Stop after this many floating-point operations, as `samerun plan` counts them."""
    global_batch_size: Count = 16
    """Sequences per step, over all devices."""
    batch_ramp: dict[Natural, Count] | None = None
    """`{0: 8, 100: 16}` trains 100 steps of 8 sequences, then steps of 16. The last size is `global_batch_size`."""
    micro_batch_size: Count | Literal["auto"] = "auto"
    """Sequences per forward pass on one device. `auto` follows the device's memory and the size of the model."""
    precision: Literal["auto"] | Precision = "auto"
    """`-mixed` computes in 16 bits on fp32 weights. `auto` is bf16-mixed on a GPU and fp32 on a CPU."""
    clip_norm: Positive | None = 1.0
    """Gradients are scaled down to this global L2 norm. `null` turns clipping off."""
    determinism: Literal["auto"] | Determinism = "auto"
    """`auto` means `exact`: the same bits on any number of ranks. `repeatable`: on the same number. `fast`: none."""
    sharding: Literal["full", "grad_op", "hybrid", "none"] = "full"
    """`grad_op` keeps weights gathered during a step; `hybrid` shards within each node; `none` replicates."""
    activation_checkpointing: bool | Literal["selective"] = False
    """Recomputes each block in the backward pass to save memory. `selective` keeps the matrix products."""
    compile: bool | Literal["auto"] = "auto"
    """Compiles each block with torch.compile. `auto` does so on a GPU."""
    loss_backend: Literal["auto", "flash", "chunked"] = "auto"
    """`auto` takes flash-attn's cross-entropy on a GPU where it is installed. Neither holds all logits at once."""
    cpu_threads: Count | Literal["auto"] = "auto"
    """Threads per rank. `auto` is 1 under `exact`, where the count decides the bits, and otherwise shares the cores."""
    cpu_kernels: Literal["auto"] | CpuKernels = "auto"
    """Who computes fp32 matrix products on a CPU. `auto` takes `onednn` on AMD's with AVX-512, where it is faster."""
    sum_group: Count | Literal["auto"] = "auto"
    """Under `exact`, this many micro-batches are added as a tree, and such sums one by one. `auto`: all of a step."""
    fp8: bool = False
    """The blocks' matrix products in 8-bit floats. Needs torchao and an L40S, H100 or later. A CPU emulates it."""

    ema: float | None = Field(default=None, gt=0, lt=1)
    """Also keep an exponential moving average of the weights, with this decay per step, and evaluate it."""
    context_parallel: Count = 1
    """Split each sequence over this many ranks, which divides the memory for activations by as much."""

    legacy_values: ClassVar[dict[str, Any]] = {
        "fp8": False,
        "tokens_per_parameter": None,
        "flops": None,
        "batch_ramp": None,
        "ema": None,
        "context_parallel": 1,
    }

    @model_validator(mode="before")
    @classmethod
    def _ends_the_ramp(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(ramp := values.get("batch_ramp"), dict):
            steps = [step for step in ramp if str(step).isdecimal()]
            return {"global_batch_size": ramp[max(steps, key=int)]} | values if steps else values
        return values

    @field_validator("precision", mode="before")
    @classmethod
    def _is_unambiguous(cls, precision: Any) -> Any:
        if precision == "bf16":
            raise ValueError("bf16 is ambiguous: write bf16-mixed (fp32 weights) or bf16-true (bf16 weights)")
        if precision == "fp16":
            raise ValueError("write fp16-mixed: fp16 needs fp32 weights and a loss scaler")
        return precision

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if not (self.steps or self.epochs or self.tokens or self.tokens_per_parameter or self.flops):
            raise ValueError("give `steps`, `epochs` or `tokens`, or else `tokens_per_parameter` or `flops`")
        if self.micro_batch_size != "auto" and self.global_batch_size % self.micro_batch_size:
            raise ValueError(
                f"global_batch_size ({self.global_batch_size}) must be a multiple of "
                f"micro_batch_size ({self.micro_batch_size})"
            )
        if self.batch_ramp is not None:
            self._check_ramp(self.batch_ramp)
        return self

    def _check_ramp(self, ramp: dict[int, int]) -> None:
        if 0 not in ramp:
            raise ValueError("batch_ramp must begin at step 0, as in {0: 8, 100: 16}")
        if (last := ramp[max(ramp)]) != self.global_batch_size:
            raise ValueError(f"batch_ramp ends at {last}, which must be global_batch_size ({self.global_batch_size})")
        if self.micro_batch_size == "auto" and self.batch_divisor != ramp[0]:
            raise ValueError("batch_ramp needs a micro_batch_size, unless every size is a multiple of the first")
        if self.micro_batch_size != "auto" and self.batch_divisor % self.micro_batch_size:
            raise ValueError(
                f"each size of batch_ramp must be a multiple of micro_batch_size ({self.micro_batch_size})"
            )

    @property
    def first_batch_size(self) -> int:
        return self.batch_ramp[0] if self.batch_ramp else self.global_batch_size

    @property
    def batch_sizes(self) -> list[int]:
        return list(self.batch_ramp.values()) if self.batch_ramp else [self.global_batch_size]

    @property
    def batch_divisor(self) -> int:
        """The largest number of rows that divides every batch."""
        return math.gcd(*self.batch_sizes)

    @property
    def batch_changes(self) -> tuple[tuple[int, int], ...]:
        """After which step the batch takes which other size."""
        ramp = sorted((self.batch_ramp or {}).items())
        return tuple(later for earlier, later in pairwise(ramp) if later[1] != earlier[1])


def obstacle_to_exact(model: Model, optimizer: Optimizer) -> tuple[Determinism, str] | None:
    """The level that `auto` comes to instead, and why."""
    if model.attention == "cudnn":
        return "fast", "model.attention: cudnn has no deterministic backward pass"
    if optimizer.user_file():
        return "repeatable", (
            "optimizer.name is your own class, whose update may depend on how a parameter is cut into shards. "
            "If it works element by element, set train.determinism: exact"
        )
    return None


def determinism_of(model: Model, train: Train, optimizer: Optimizer) -> Determinism:
    """The level of a new run."""
    if train.determinism != "auto":
        return train.determinism
    return obstacle[0] if (obstacle := obstacle_to_exact(model, optimizer)) else "exact"


def check_combination(model: Model, peft: Peft | None, train: Train, optimizer: Optimizer) -> None:
    """Raises a ValueError with the reason if the sections, each valid alone, cannot work together."""
    llama_adapter = peft is not None and peft.method == "llama_adapter"
    refusals = {
        "model.quantization needs `peft`: quantized weights cannot be trained": model.quantization and not peft,
        "model.mup knows the rates for AdamW and Muon, and not for your own class in optimizer.name": (
            model.mup and optimizer.user_file()
        ),
        "`peft` needs a transformers model, not your own class in model.architecture": peft and model.user_file(),
        "model.freeze_layers cannot be combined with `peft`, which freezes the whole model": (
            peft and model.freeze_layers
        ),
        "train.compile cannot be combined with model.quantization: bitsandbytes' layers do not compile": (
            model.quantization and train.compile is True
        ),
        "train.compile cannot be combined with peft.method llama_adapter: its attention does not compile": (
            llama_adapter and train.compile is True
        ),
        f"model.attention {model.attention} needs 16-bit compute: set train.precision to bf16-mixed": (
            model.attention in ("flash", "flash3", "cudnn") and train.precision == "fp32"
        ),
        "train.fp8 cannot be combined with `peft`: the base would be used in other numbers than it is exported in": (
            train.fp8 and peft
        ),
        "train.fp8 cannot be combined with fp16-mixed: set train.precision to bf16-mixed": (
            train.fp8 and train.precision == "fp16-mixed"
        ),
        "model.attention cudnn has no deterministic backward pass: it needs `train.determinism: fast`": (
            model.attention == "cudnn" and train.determinism not in ("auto", "fast")
        ),
        "optimizer.backend apex keeps fp32 moments, which defeats train.precision bf16-true: use "
        "`optimizer.name: anyprecision` or bf16-mixed": optimizer.backend == "apex" and train.precision == "bf16-true",
    }
    for reason, applies in refusals.items():
        if applies:
            raise ValueError(reason)
