"""The model, its optimizer and one training step, on any number of ranks."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from training.data.batches.references import References
from training.data.batches.samples import MicroBatch
from training.engine.average import Average
from training.engine.initial_weights import fill_initial_weights
from training.engine.norms import measure_norms
from training.engine.optim.gradient_norm import order_free_norm, plain_norm
from training.engine.optim.loss_scaler import LossScaler
from training.engine.optim.sharded import ShardedOptimizer, StoredTensors, local
from training.engine.process import configure_process, keep_freed_memory
from training.engine.reduction.methods import build_reduction
from training.engine.reduction.order import Deal
from training.engine.reduction.ordered_sum import Observer
from training.engine.rounds import Rounds
from training.engine.sharding import Sharding
from training.engine.teacher import ShardedTeacher
from training.engine.transforms import compiled_loss_kernel, transform_block
from training.model.attention import stock_attention, stock_implementation, use_mask_free_attention
from training.model.build import build_model, build_skeleton, derive_seed, embedding_rows
from training.model.checks import check_model
from training.model.config import is_user_model
from training.model.fp8 import use_fp8
from training.model.inputs import idle_inputs, to_device
from training.model.loss_kernels import Kernel, flash_kernel, log_softmax_kernel, softmax_kernel
from training.model.mup import rate_factors
from training.model.objectives import build_objective, over_the_step
from training.model.precision import COMPUTE_DTYPE
from training.model.predictions import Predictions
from training.model.structure import blocks_of, count_parameters, saved_weights, trainable
from training.model.with_loss import ModelWithLoss
from training.settings.resolved import Backends, EngineSpec


@dataclass(frozen=True)
class StepResult:
    loss: float
    """The mean over the global batch's supervised tokens, or its pairs. Auxiliary losses are left out."""
    grad_norm: float
    """Before clipping. Infinite in an fp16 step that overflowed and was skipped."""
    flag: int
    """The largest flag of any rank."""
    finite: bool
    """False if the run has diverged. The weights are then those from before the step."""
    parts: dict[str, float] = field(default_factory=dict)
    """The objective's other means."""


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
        teacher_skeleton: Any = None,
    ) -> None:
        """With `resuming`, the tensors of `weights()` hold placeholders until the caller loads into them.

        `scratch` is a folder with room for the whole model, in which the initial weights are made. A `skeleton` takes
        the place of the spec's model, and gets no weights at all.
        """
        self.spec, self.backends, self.device = spec, backends, device
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        self._scratch = scratch
        configure_process(spec, backends, device)

        self.module = _unsharded_model(spec, backends, device, skeleton)
        self.parameter_count = count_parameters(self.module)
        self.trainable_count = sum(parameter.numel() for parameter in trainable(self.module).values())

        objective = build_objective(spec, embedding_rows(spec, self.module))
        self._root = ModelWithLoss(self.module, objective, _loss_kernel(backends, device))
        self._sharding = Sharding(self._root, spec, COMPUTE_DTYPE[backends.precision], device)
        self._reduction = build_reduction(self._sharding, spec, backends)
        self._rounds = Rounds(spec, backends, self._reduction.team, self.module)
        with self._uncompiled():
            self._root.fuse_head(device)
        self._sharding.release_weights()
        if skeleton is None and not spec.model.quantization and (spec.peft or not resuming):
            fill_initial_weights(self.module, spec, backends.precision, device, scratch)
        self._teacher = ShardedTeacher(spec, backends, device, scratch, teacher_skeleton) if spec.teacher else None
        self._average = Average(self.module, spec.train.ema) if spec.train.ema else None
        self.references: References | None = None
        """Where pairs get their reference from, unless they come with one."""

        factors = rate_factors(self.module, spec)
        self._optimizer = ShardedOptimizer(self.module, spec.optimizer, backends.optimizer, factors, exact=spec.exact)
        self._scaler = LossScaler() if backends.precision == "fp16-mixed" else None
        if device.type == "cpu":
            keep_freed_memory(spec)

    def micro_batches(self, step: int = 1, rank: int | None = None) -> list[tuple[int, int]]:
        """(first row, rows) of a rank's part of a step's batch, by default of this one's."""
        return self._rounds.micro_batches(step, self._rank if rank is None else rank)

    @property
    def units(self) -> list[nn.Module]:
        """The modules before whose forward pass FSDP gathers weights. The last holds the others, and the loss."""
        return self._sharding.units

    @contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        """It sees all that this rank computes by itself: the gradients and the objective's sums of each share."""
        self._reduction.show_to(observer)
        yield
        self._reduction.show_to(None)

    def bytes_between_rounds(self, rows: int) -> int:
        """Of the unfinished sums that a rank holds while it accumulates gradients, in a step with this many rows."""
        return int(4 * self.trainable_count * self._reduction.gradients_held(self._rounds.deal_of(rows)))

    def step(
        self,
        step: int,
        batches: list[MicroBatch],
        terms: int,
        lr: float,
        flag: Callable[[], int] = int,
        before_update: Callable[[], None] | None = None,
    ) -> StepResult:
        """One update from this rank's `micro_batches()`. `before_update` sees the gradients before clipping.

        `terms` is what the loss is averaged over: the supervised tokens of all ranks, or their pairs.
        """
        terms, scale = max(terms, 1), self._scaler.scale if self._scaler else 1.0
        sums = self._accumulate_gradients(step, self._rounds.deal(step), batches, scale / terms)
        if self._scaler:
            self._optimizer.scale_gradients(1 / scale)
        if before_update:
            before_update()
        values, norm, agreed = self._agree(sums, flag())  # asked late, so that a signal during this step counts
        parts = {name: over_the_step(name, own, terms) for name, own in zip(self._root.names, values, strict=True)}
        loss = parts.pop("loss")

        finite = math.isfinite(loss) and math.isfinite(norm)
        if finite:
            if (limit := self.spec.train.clip_norm) and norm > limit:
                self._optimizer.scale_gradients(limit / (norm + 1e-6))
            self._optimizer.step(lr)
            if self._average:
                self._average.update(step)
        if self._scaler and math.isfinite(loss):
            self._scaler.update(overflowed=not finite)
            finite = not self._scaler.is_exhausted
        self._optimizer.zero_grad()
        return StepResult(loss, norm if math.isfinite(norm) else math.inf, agreed, finite, parts)

    def dry_passes(self, step: int, batches: list[MicroBatch], terms: int = 1, rank: int | None = None) -> None:
        """A step's forward and backward passes, without any effect on the run. With `rank`, as that one does them."""
        scale = self._scaler.scale if self._scaler else 1.0
        self._accumulate_gradients(step, self._rounds.deal(step), batches, scale / max(terms, 1), rank)
        self._optimizer.zero_grad()

    def drop_gradients(self) -> None:
        self._optimizer.zero_grad()

    def gradients_of(self, batch: MicroBatch, rank: int | None = None) -> dict[str, Tensor]:
        """From a single pass in which each rank computes its batch. The weights stay as they are."""
        one_each = Deal(self._ranks, self._ranks, self._reduction.team)
        self._accumulate_gradients(0, one_each, [batch], 1 / max(batch.terms, 1), rank)
        gradients = {name: each.grad for name, each in self._optimizer.parameters.items() if each.grad is not None}
        self._optimizer.zero_grad()
        return gradients

    def sums(self, batch: MicroBatch | None, by_token: list[float] | None = None) -> dict[str, float]:
        """The summed loss of this rank's batch and its parts, in eval mode. A rank without a batch passes None."""
        inputs = idle_inputs(self.device) if batch is None else to_device(self._with_reference(batch), self.device)
        with self._evaluating():
            sums = self._root.score(inputs, 1.0, self._teacher.head(inputs) if self._teacher else None, by_token)[1]
        return dict(zip(self._root.names, sums.tolist(), strict=True))

    def row_log_probs(self, batch: MicroBatch | None) -> list[float]:
        inputs = idle_inputs(self.device) if batch is None else to_device(batch, self.device)
        with self._evaluating():
            return self._root.row_log_probs(inputs)

    def log_probs(self, batch: MicroBatch | None, temperature: float) -> np.ndarray:
        """Of each target, computed as a step would."""
        inputs = self._rounds.inputs(batch, self.device)
        with self._evaluating():
            return Predictions(self._root.head(inputs), inputs).log_probs(temperature).cpu().numpy()

    def run_with_whole_weights(self, work: Callable[[Any], Any]) -> Any:
        """`work` is given the model, and may call it more often on one rank than on another."""
        with self._evaluating(), self._sharding.whole_weights(), stock_attention(self.module.config):
            return self._root(lambda: work(self.module))

    def run_in_eval_mode(self, seed: int, work: Callable[[], Any]) -> Any:
        """Does some work with `module`, which can be called meanwhile, in eval mode and without gradients."""
        _seed_device(self.device, seed)
        with self._evaluating():
            return self._root(work)

    def weights(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint holds."""
        own = {name: tensor.detach() for name, tensor in saved_weights(self.module).items()}
        return own | (self._average.tensors if self._average else {})

    @contextmanager
    def with_averaged_weights(self) -> Iterator[None]:
        assert self._average
        with self._weights_set_aside():
            self._average.copy_into_model()
            yield

    @contextmanager
    def with_starting_weights(self) -> Iterator[None]:
        with self._weights_set_aside() as weights:
            if self.spec.peft:  # an adapter begins without any effect
                torch._foreach_zero_(weights)
            else:
                fill_initial_weights(self.module, self.spec, self.backends.precision, self.device, self._scratch)
            yield

    def copy_of_shards(self) -> list[Tensor]:
        """This rank's part of the weights, for `with_shards`."""
        return [local(tensor).detach().clone() for tensor in saved_weights(self.module).values()]

    @contextmanager
    def with_shards(self, shards: list[Tensor]) -> Iterator[None]:
        with self._weights_set_aside() as weights:
            torch._foreach_copy_(weights, shards)
            yield

    def optimizer_state(self) -> dict[str, Tensor]:
        return self._optimizer.state() | (self._scaler.state() if self._scaler else {})

    def load_optimizer_state(self, stored: StoredTensors, read: Callable[[dict[str, Tensor]], None]) -> None:
        """`stored` lists a checkpoint's tensors; `read` is called once, and fills the ones it is given in place."""
        scaler = {key: value for key, value in self._scaler.state().items() if key in stored} if self._scaler else {}
        self._optimizer.load(stored, lambda tensors: read(tensors | scaler))

    def norms(self) -> list[dict[str, Any]]:
        """Has rows for gradients only when called from `before_update`."""
        return measure_norms(self.module, self._sharding.group)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self._root.eval()
        with torch.no_grad(), self._uncompiled():
            yield
        self._sharding.release_weights()
        if self._teacher:
            self._teacher.release_weights()

    @contextmanager
    def _weights_set_aside(self) -> Iterator[list[Tensor]]:
        """Yields this rank's shards, to be overwritten. The copy takes the room that gradients have in a step."""
        weights = [local(tensor).detach() for tensor in saved_weights(self.module).values()]
        copies = self.copy_of_shards()
        try:
            yield weights
        finally:  # what has failed meanwhile may be followed by a save
            torch._foreach_copy_(weights, copies)

    def _accumulate_gradients(
        self, step: int, deal: Deal, batches: list[MicroBatch], factor: float, rank: int | None = None
    ) -> Tensor:
        """Returns the objective's sums for each share of the step (see `Deal`), with zeros for those of other ranks."""
        shares = [deal.share(self._rank if rank is None else rank, turn) for turn in range(deal.rounds)]
        if len(batches) != (expected := len(shares) - shares.count(None)):
            raise ValueError(f"expected {expected} micro-batches, got {len(batches)}")
        all_sums = torch.zeros(deal.shares, len(self._root.names), dtype=torch.float64, device=self.device)
        self._root.train(self.spec.sample.has_dropout)
        for turn, share in enumerate(shares):
            self._reduction.begin_round(deal, turn)
            batch = None if share is None else self._with_reference(batches[turn])
            _seed_device(self.device, derive_seed(self.spec.seed, step, share or 0))
            inputs = self._rounds.inputs(batch, self.device)
            scaled, sums = self._root.score(inputs, factor, self._teacher.head(inputs) if self._teacher else None)
            scaled.backward()
            self._reduction.end_round(deal, turn)
            if self._reduction.observer:
                self._reduction.observer([sums])
            if share is not None:
                all_sums[share] = sums
        if self._teacher:
            self._teacher.release_weights()
        return all_sums

    def _agree(self, sums: Tensor, flag: int) -> tuple[list[list[float]], float, int]:
        """Each sum of each share, the gradient norm and the largest flag. This is a step's one wait for the device."""
        norm = (order_free_norm if self.spec.exact else plain_norm)(self._optimizer.gradients(), self._sharding.group)
        flags = sums.new_zeros(self._ranks)
        flags[self._rank].fill_(flag)
        shared = torch.cat([sums.flatten(), flags])
        dist.all_reduce(shared)  # each place is filled by one rank, so nothing is rounded
        *values, grad_norm = torch.cat([shared, norm[None]]).tolist()
        size, columns = sums.numel(), sums.shape[1]
        return [values[column:size:columns] for column in range(columns)], grad_norm, int(max(values[size:]))

    def _with_reference(self, batch: MicroBatch) -> MicroBatch:
        return self.references.attach(batch) if self.references else batch

    def _uncompiled(self) -> Any:
        return torch.compiler.set_stance("force_eager") if self.backends.compile else nullcontext()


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
    """Also the generators that a user's code may draw from."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
