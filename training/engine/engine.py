"""The model, its optimizer and one training step, on any number of ranks."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from training.batches.samples import MicroBatch
from training.engine.backends import warn_once
from training.engine.flops import flops_per_token
from training.engine.initial_weights import fill_initial_weights
from training.engine.norms import measure_norms
from training.engine.process import configure_process, keep_freed_memory
from training.engine.sharding import Sharding
from training.engine.transforms import compiled_length, compiled_loss_kernel, transform_block
from training.errors import UserError
from training.model.attention import stock_implementation, use_mask_free_attention
from training.model.build import build_model, build_skeleton, derive_seed
from training.model.checks import check_model
from training.model.config import is_user_model
from training.model.fp8 import fp8_length, use_fp8
from training.model.inputs import Inputs, idle_inputs, to_device
from training.model.loss_kernels import Kernel, flash_kernel, log_softmax_kernel, softmax_kernel
from training.model.objective import Objective
from training.model.precision import COMPUTE_DTYPE
from training.model.structure import blocks_of, count_parameters, saved_weights, trainable
from training.optim.gradient_norm import order_free_norm, plain_norm
from training.optim.loss_scaler import LossScaler
from training.optim.sharded import ShardedOptimizer, StoredTensors
from training.settings.resolved import Backends, EngineSpec


@dataclass(frozen=True)
class StepResult:
    loss: float
    """The mean over the supervised tokens of the global batch, without auxiliary losses."""
    grad_norm: float
    """Before clipping. Infinite in an fp16 step that overflowed and was skipped."""
    flag: int
    """The largest flag of any rank."""
    finite: bool
    """False if the run has diverged. The weights are then those from before the step."""


class Engine:
    """All ranks must make the same calls in the same order."""

    def __init__(
        self,
        spec: EngineSpec,
        backends: Backends,
        device: torch.device,
        *,
        resuming: bool,
        scratch: Path | None = None,
        skeleton: Any = None,
    ) -> None:
        """With `resuming`, the tensors of `weights()` hold placeholders until the caller loads into them.

        `scratch` is a folder with room for the whole model, in which the initial weights are made. A `skeleton` takes
        the place of the spec's model, and gets no weights at all.
        """
        self.spec, self.backends, self.device = spec, backends, device
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        self._check_rounds()
        configure_process(spec, backends, device)

        self.module = _unsharded_model(spec, backends, device, skeleton)
        self.parameter_count = count_parameters(self.module)
        self.trainable_count = sum(parameter.numel() for parameter in trainable(self.module).values())
        self.flops_per_token = flops_per_token(self.module, spec.sequence_length)

        self._objective = Objective(self.module, _loss_kernel(backends, device))
        self._sharding = Sharding(self._objective, spec, COMPUTE_DTYPE[backends.precision], device)
        with self._uncompiled():
            self._objective.fuse_head(device)
        self._sharding.release_weights()
        if skeleton is None and not spec.model.quantization and (spec.peft or not resuming):
            fill_initial_weights(self.module, spec, backends.precision, device, scratch)

        self._optimizer = ShardedOptimizer(self.module, spec.optimizer, backends.optimizer, exact=spec.exact)
        self._scaler = LossScaler() if backends.precision == "fp16-mixed" else None
        if device.type == "cpu":
            keep_freed_memory(spec)

    def micro_batches(self, step: int = 1) -> list[tuple[int, int]]:
        """(first row, rows) of this rank's part of a step's batch. Micro-batch m goes to rank m mod ranks."""
        rows = self.backends.micro_batch_size
        return [(index * rows, rows) for index in range(self._rank, self._micro_batch_count(step), self._ranks)]

    def step(
        self,
        step: int,
        batches: list[MicroBatch],
        supervised_tokens: int,
        lr: float,
        flag: Callable[[], int] = int,
        before_update: Callable[[], None] | None = None,
    ) -> StepResult:
        """One update from this rank's `micro_batches()`. `before_update` sees the gradients before clipping."""
        tokens, scale = max(supervised_tokens, 1), self._scaler.scale if self._scaler else 1.0
        losses = self._accumulate_gradients(step, batches, scale / tokens)
        if self._scaler:
            self._optimizer.scale_gradients(1 / scale)
        if before_update:
            before_update()
        loss, norm, agreed = self._agree(losses, flag())  # asked late, so that a signal during this step counts

        finite = math.isfinite(loss) and math.isfinite(norm)
        if finite:
            if (limit := self.spec.train.clip_norm) and norm > limit:
                self._optimizer.scale_gradients(limit / (norm + 1e-6))
            self._optimizer.step(lr)
        if self._scaler and math.isfinite(loss):
            self._scaler.update(overflowed=not finite)
            finite = not self._scaler.is_exhausted
        self._optimizer.zero_grad()
        return StepResult(loss / tokens, norm if math.isfinite(norm) else math.inf, agreed, finite)

    def dry_passes(self, step: int, batches: list[MicroBatch]) -> None:
        """A step's forward and backward passes, without any effect on the run."""
        self._accumulate_gradients(step, batches, 1.0)
        self._optimizer.zero_grad()

    @torch.no_grad()
    def loss_sum(self, batch: MicroBatch | None) -> float:
        """The summed loss of this rank's batch, in eval mode. A rank without a batch passes None."""
        with self._uncompiled():
            _, loss = self._objective.eval()(
                idle_inputs(self.device) if batch is None else to_device(batch, self.device)
            )
        self._sharding.release_weights()
        return loss.item()

    def weights(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint holds."""
        return {name: tensor.detach() for name, tensor in saved_weights(self.module).items()}

    def optimizer_state(self) -> dict[str, Tensor]:
        return self._optimizer.state() | (self._scaler.state() if self._scaler else {})

    def load_optimizer_state(self, stored: StoredTensors, read: Callable[[dict[str, Tensor]], None]) -> None:
        """`stored` lists a checkpoint's tensors; `read` is called once, and fills the ones it is given in place."""
        scaler = {key: value for key, value in self._scaler.state().items() if key in stored} if self._scaler else {}
        self._optimizer.load(stored, lambda tensors: read(tensors | scaler))

    def norms(self) -> list[dict[str, Any]]:
        """Has rows for gradients only when called from `before_update`."""
        return measure_norms(self.module, self._sharding.group)

    def _accumulate_gradients(self, step: int, batches: list[MicroBatch], factor: float) -> Tensor:
        """Returns the summed loss of each micro-batch of the global batch, with zeros for those of other ranks."""
        if len(batches) != len(self.micro_batches(step)):
            raise ValueError(f"expected {len(self.micro_batches(step))} micro-batches, got {len(batches)}")
        count = self._micro_batch_count(step)
        losses = torch.zeros(count, dtype=torch.float64, device=self.device)
        if not self._objective.training:
            self._objective.train()
        for turn, first in enumerate(range(0, count, self._ranks)):
            remaining = count - first
            self._sharding.begin_round(min(remaining, self._ranks), is_last=remaining <= self._ranks)
            if self._sharding.reducers:
                self._optimizer.zero_grad()  # they carry the sum, so FSDP must assign their result, not add it
            batch = batches[turn] if turn < len(batches) else None
            _seed_device(self.device, derive_seed(self.spec.seed, step, first + self._rank))
            objective, loss = self._objective(self._training_inputs(batch), factor)
            objective.backward()
            if batch is not None:
                losses[first + self._rank] = loss
        self._sharding.end_step()
        return losses

    def _agree(self, losses: Tensor, flag: int) -> tuple[float, float, int]:
        """The summed loss, gradient norm and largest flag of all ranks. This is a step's one wait for the device."""
        norm = (order_free_norm if self.spec.exact else plain_norm)(self._optimizer.gradients(), self._sharding.group)
        flags = losses.new_zeros(self._ranks)
        flags[self._rank].fill_(flag)
        shared = torch.cat([losses, flags])
        dist.all_reduce(shared)  # each place is filled by one rank, so nothing is rounded
        *values, grad_norm = torch.cat([shared, norm[None]]).tolist()
        return sum(values[: len(losses)]), grad_norm, int(max(values[len(losses) :]))

    def _training_inputs(self, batch: MicroBatch | None) -> Inputs:
        if batch is None:
            rows, length = self.backends.micro_batch_size, self.spec.sequence_length
            rows, length = (rows, length) if self.backends.compile else (1, 2)
            return idle_inputs(self.device, rows, self._padded_length(rows, length))
        return to_device(batch, self.device, self._padded_length(*batch.input_ids.shape))

    def _padded_length(self, rows: int, length: int) -> int:
        if self.backends.compile:
            length = compiled_length(length, self.spec.sequence_length)
        return fp8_length(rows, length) if self.spec.train.fp8 else length

    def _uncompiled(self) -> Any:
        return torch.compiler.set_stance("force_eager") if self.backends.compile else nullcontext()

    def _micro_batch_count(self, step: int) -> int:
        return self.spec.train.batch_size_at(step) // self.backends.micro_batch_size

    def _check_rounds(self) -> None:
        rows = min(self.spec.train.batch_sizes)
        count = rows // self.backends.micro_batch_size
        split = (
            f"train.global_batch_size {rows} with micro_batch_size "
            f"{self.backends.micro_batch_size} gives {count} micro-batches for {self._ranks} ranks"
        )
        if count < self._ranks:
            raise UserError(f"{split}, so some would never get work. Use fewer devices or smaller micro-batches")
        if idle := -count % self._ranks:
            warn_once(f"{split}, so {idle} of them idle in the last round of each step")


def _unsharded_model(spec: EngineSpec, backends: Backends, device: torch.device, model: Any) -> Any:
    attention = stock_implementation(backends.attention)
    if model is None and spec.model.quantization:
        model = build_model(spec, backends.precision, attention, device)
    elif model is None:
        model = build_skeleton(spec, backends.precision, attention)
    check_model(spec, model)
    if not is_user_model(spec):
        use_mask_free_attention(model.config, backends.attention, spec.sequence_length)
    blocks, checkpointing = blocks_of(model), spec.train.activation_checkpointing
    for block in blocks:
        if spec.train.fp8:
            use_fp8(block, emulated=device.type == "cpu")
        # The backward pass begins with the last block, which would be recomputed at once.
        is_spared = checkpointing is True and block is blocks[-1]
        transform_block(block, False if is_spared else checkpointing, compiled=backends.compile)
    return model


def _loss_kernel(backends: Backends, device: torch.device) -> Kernel:
    if backends.loss == "flash":
        return flash_kernel
    if device.type == "cpu":
        return softmax_kernel
    return compiled_loss_kernel() if backends.compile else log_softmax_kernel


def _seed_device(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
