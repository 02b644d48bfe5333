"""The objectives that `objective.name` can choose. A user's is written like the built-in ones.

Each returns sums over a micro-batch: `loss`, which is trained on, and any parts, which become metrics.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from training.data.batches.samples import Sampled
from training.errors import UserError
from training.model.inputs import Inputs
from training.model.predictions import Chunk, Head, Predictions, Values, token_losses
from training.settings.resolved import EngineSpec
from training.settings.user_code import load_definition
from training.store.checkpoints import COLUMNS, DIGEST, METRICS

LARGEST_GAP = "largest_logprob_gap"  # between the sampler and the trainer
RESERVED_NAMES = {*COLUMNS[METRICS], DIGEST, LARGEST_GAP, "tokens", "pairs", "bits_per_byte", "rollback", "run"}


def dpo(predictions: Predictions, beta: float) -> Values:
    chosen, rejected = (beta * (answers.log_probs - answers.reference) for answers in predictions.answers())
    return {
        "loss": -nn.functional.logsigmoid(chosen - rejected).sum(),
        "chosen_reward": chosen.sum(),
        "rejected_reward": rejected.sum(),
        "accuracy": (chosen > rejected).sum(),
    }


def distill(predictions: Predictions, temperature: float, weight: float) -> Values:
    def compare(chunk: Chunk) -> Values:
        assert chunk.teacher_logits is not None
        student = (chunk.logits / temperature).log_softmax(dim=1)
        teacher = (chunk.teacher_logits / temperature).log_softmax(dim=1)
        return {"cross_entropy": token_losses(chunk), "kl": (teacher.exp() * (teacher - student)).sum(dim=1)}

    sums = {name: values.sum() for name, values in predictions.per_token(compare).items()}
    # The square keeps the size of the gradient at any temperature.
    return {"loss": (1 - weight) * sums["cross_entropy"] + weight * temperature**2 * sums["kl"]} | sums


def grpo(predictions: Predictions, temperature: float, beta: float) -> Values:
    """Each batch is trained on once, by the weights that have sampled it, so there is no ratio to clip."""
    log_probs, (advantages, as_sampled, reference) = predictions.log_probs(temperature), predictions.sampled
    ratio = (log_probs - log_probs.detach()).exp()  # 1, with the gradient of the log-probability
    values = {"loss": -(advantages * ratio).sum(), LARGEST_GAP: (log_probs - as_sampled).abs().max()}
    if not beta:
        return values
    kl = (ratio * ((reference - log_probs).exp() - (reference - log_probs) - 1)).sum()
    return values | {"loss": values["loss"] + beta * kl, "kl": kl}


def over_the_step(name: str, values: list[float], terms: int) -> float:
    """From an objective's value for each micro-batch."""
    return max(values) if name == LARGEST_GAP else sum(values) / terms


@dataclass(frozen=True)
class Objective:
    function: Callable[[Predictions], Values]
    names: tuple[str, ...]
    """`loss`, then the parts. They are known in advance, since a rank without work has to report them too."""

    def __call__(self, predictions: Predictions) -> list[torch.Tensor]:
        sums = self.function(predictions)
        if sums.keys() != set(self.names):
            raise UserError(f"objective.name: it must always return {', '.join(self.names)}, not {', '.join(sums)}")
        return [sums[name].float() for name in self.names]


def build_objective(spec: EngineSpec, vocabulary: int) -> Objective | None:
    """None for the plain cross-entropy."""
    if spec.objective.is_plain:
        return None
    function = _function(spec)
    return Objective(function, tuple(dict.fromkeys(["loss", *_try(function, spec, vocabulary, copies=1)])))


def check_objective(spec: EngineSpec, vocabulary: int) -> None:
    """Tries a user's objective on made-up logits."""
    if not spec.objective.user_file():
        return
    once, twice = (_try(_function(spec), spec, vocabulary, copies) for copies in (1, 2))
    if not once["loss"].requires_grad:
        raise UserError("objective.name: its `loss` has no gradient; compute it from the logits, without `detach`")
    for name, value in once.items():
        if name in RESERVED_NAMES - {"loss"} or not name.isidentifier():
            raise UserError(f"objective.name: a part cannot be called {name!r}; take a plain name that no metric has")
        if not torch.isclose(2 * value.float(), twice[name].float(), rtol=1e-3, atol=1e-5, equal_nan=True):
            raise UserError(
                f"objective.name: its `{name}` does not double when a batch is repeated. Return sums, not means: "
                f"samerun divides by the {spec.sample.unit_in_words} of the whole step"
            )


def _function(spec: EngineSpec) -> Callable[[Predictions], Values]:
    settings = spec.objective
    built_in: dict[str, Callable[[Predictions], Values]] = {
        "cross_entropy": partial(Predictions.cross_entropy, z_loss=settings.z_loss),
        "dpo": partial(dpo, beta=settings.beta),
        "distill": partial(distill, temperature=settings.temperature, weight=settings.weight),
        "grpo": partial(grpo, temperature=settings.temperature, beta=settings.beta),
    }
    if settings.name in built_in:
        return built_in[settings.name]
    definition = load_definition(settings.name, "objective.name")
    make: Any = definition if inspect.isclass(definition) else partial(partial, definition)
    try:
        function = make(**settings.settings)
    except TypeError as error:
        raise UserError(f"objective.settings: your class is called with these keys: {error}") from None
    if isinstance(function, nn.Module) and list(function.parameters()):
        raise UserError("objective.name: it has parameters, which would not be trained. Put them into the model")
    return function


def _try(function: Callable[[Predictions], Values], spec: EngineSpec, vocabulary: int, copies: int) -> Values:
    """On two rows of two tokens, `copies` times over."""
    logits = torch.arange(4.0 * vocabulary).sin().view(4, vocabulary).repeat(copies, 1).requires_grad_()
    targets = torch.arange(4).repeat(copies)
    reference = torch.arange(-9.0, -7.0).repeat(copies) if spec.sample.has_reference else None
    pairs, sampled = copies * (spec.sample.rows - 1), Sampled(*torch.zeros(3, len(targets)))
    inputs = Inputs(targets.view(-1, 2), targets, pairs=pairs, reference=reference, sampled=sampled)
    teacher = Head(logits.detach().flip(1)) if spec.teacher else None
    try:
        with torch.enable_grad():
            sums = function(Predictions(Head(logits), inputs, teacher))
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"objective.name: it fails on a trial batch: {type(error).__name__}: {error}") from error
    is_sums = isinstance(sums, dict) and all(torch.is_tensor(value) and not value.ndim for value in sums.values())
    if not is_sums or "loss" not in sums:
        raise UserError("objective.name: it must return a dict of sums, each a scalar tensor, with `loss` among them")
    return sums
