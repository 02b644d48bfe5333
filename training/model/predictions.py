"""What an objective is given: a micro-batch's predictions, from which it never needs all logits at once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from training.data.batches.samples import Sampled
from training.errors import UserError
from training.model.fused_loss import chunk_rows, linear_cross_entropy
from training.model.inputs import Inputs
from training.model.loss_kernels import Kernel, LogitTransform, log_softmax_kernel, z_loss_kernel

Values = dict[str, Tensor]
# Autograd keeps several tensors of a chunk's size, so these chunks are smaller than those of the fused loss.
COPIES_OF_A_CHUNK = 4
# The teacher's logit for a row of padding that only the student has. Not -inf, which would make 0 x inf.
IMPOSSIBLE = -1e4


class Head(NamedTuple):
    """The supervised tokens just before the output layer, and that layer. Without `weight` the rows are logits."""

    rows: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    transform: LogitTransform = LogitTransform()

    def logits(self, rows: Tensor) -> Tensor:
        logits = rows if self.weight is None else nn.functional.linear(rows, self.weight, self.bias)
        return self.transform(logits.float())


class Chunk(NamedTuple):
    """Some of the supervised tokens."""

    logits: Tensor
    """(tokens, vocabulary), in fp32."""
    targets: Tensor
    teacher_logits: Tensor | None
    """Of the same shape, if `objective.teacher` is set."""


class Answers(NamedTuple):
    """The chosen or the rejected answers. Each field has a value for each pair."""

    log_probs: Tensor
    reference: Tensor
    """The same under the starting model."""
    tokens: Tensor


@dataclass(frozen=True)
class Predictions:
    _head: Head
    _inputs: Inputs
    _teacher: Head | None = None
    _factor: float = 1.0
    """What the loss is going to be multiplied by. The fused loss has to know, as it computes gradients at once."""
    _kernel: Kernel = log_softmax_kernel

    def per_token(self, function: Callable[[Chunk], Values]) -> Values:
        """Joins what the function gives for each chunk: tensors with a value for each token. They have gradients.

        A chunk's logits are dropped, and computed again in the backward pass.
        """
        head, teacher = self._head, self._teacher

        def on_chunk(rows: Tensor, targets: Tensor, teacher_rows: Tensor | None = None) -> Values:
            logits, taught = head.logits(rows), None
            if teacher and teacher_rows is not None:
                taught = teacher.logits(teacher_rows)
                taught = nn.functional.pad(taught, (0, logits.shape[1] - taught.shape[1]), value=IMPOSSIBLE)
            values = function(Chunk(logits, targets, taught))
            if not isinstance(values, dict) or any(value.shape != targets.shape for value in values.values()):
                raise UserError("objective: `per_token` needs a dict of tensors that have one value for each token")
            return values

        vocabulary = head.rows.shape[1] if head.weight is None else len(head.weight)
        size = chunk_rows(COPIES_OF_A_CHUNK * vocabulary, head.rows.device)
        columns = [head.rows, self._inputs.targets, *([teacher.rows] if teacher else [])]
        run = partial(checkpoint, on_chunk, use_reentrant=False) if torch.is_grad_enabled() else on_chunk
        chunks = [run(*chunk) for chunk in zip(*(column.split(size) for column in columns), strict=True)]
        return {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}

    def cross_entropy(self, z_loss: float = 0) -> Values:
        """The sums `cross_entropy` and `z_loss`, and `loss`, which adds them and alone has a gradient.

        It is faster than `per_token`, since it computes the logits only once.
        """
        rows, weight, bias, transform = self._head
        if weight is None or not torch.is_grad_enabled():
            losses, z_losses = (each.sum() for each in self.per_token(partial(_with_z_loss, z_loss)).values())
            return {"loss": losses + z_losses, "cross_entropy": losses.detach(), "z_loss": z_losses.detach()}
        kernel = partial(z_loss_kernel, z_loss) if z_loss else self._kernel
        scaled, parts = linear_cross_entropy(rows, weight, bias, self._inputs.targets, transform, self._factor, kernel)
        losses, z_losses = parts if parts.ndim else (parts, torch.zeros_like(parts))
        return {"loss": scaled / self._factor, "cross_entropy": losses, "z_loss": z_losses}

    def answers(self) -> tuple[Answers, Answers]:
        """For preference pairs: the chosen answers and the rejected ones."""
        if self._inputs.reference is None:
            raise UserError("objective: `answers` needs preference pairs: sources with `chosen` and `rejected`")
        tokens = self._row_sums(torch.ones_like(self._inputs.targets))
        fields = (self.row_log_probs(), self._inputs.reference, tokens)
        return Answers(*(field[0::2] for field in fields)), Answers(*(field[1::2] for field in fields))

    @property
    def sampled(self) -> Sampled:
        assert self._inputs.sampled
        return self._inputs.sampled

    def log_probs(self, temperature: float) -> Tensor:
        """Of each target."""

        def of_chunk(chunk: Chunk) -> Values:
            return {"loss": token_losses(chunk._replace(logits=chunk.logits / temperature))}

        return -self.per_token(of_chunk)["loss"]

    def row_log_probs(self) -> Tensor:
        return -self._row_sums(self.per_token(lambda chunk: {"loss": token_losses(chunk)})["loss"])

    def _row_sums(self, values: Tensor) -> Tensor:
        shape, places = self._inputs.input_ids.shape, self._inputs.supervised
        if places is not None:
            values = values.new_zeros(shape.numel()).index_copy(0, places, values)
        return values.view(shape).sum(dim=1)


def token_losses(chunk: Chunk) -> Tensor:
    return nn.functional.cross_entropy(chunk.logits, chunk.targets, reduction="none")


def _with_z_loss(weight: float, chunk: Chunk) -> Values:
    return {"cross_entropy": token_losses(chunk), "z_loss": weight * chunk.logits.logsumexp(dim=1).square()}
