"""From prompts to groups of scored answers, on any number of ranks."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from training.data.batch_text import decoder_of
from training.data.batches.corpus import Span
from training.engine.between_ranks import Gather
from training.engine.grpo.prompts import Prompt, Prompts
from training.engine.grpo.reward_functions import Call
from training.engine.grpo.rewards import Rewards
from training.engine.grpo.sampler import Answer, sample
from training.engine.grpo.together import work_together
from training.engine.loop.feed import NoBatch
from training.model.build import derive_seed
from training.model.speech import stop_ids
from training.settings.objective import Objective
from training.settings.rewards import reward_columns
from training.store.run.spec import RunSpec

# Calls its argument with the whole model, in eval mode, and returns the result.
WithModel = Callable[[Callable[[Any], Any]], Any]
LEAST_SPREAD = 1e-4  # added to a spread before it divides, as in TRL


@dataclass(frozen=True)
class Group:
    """The answers to one prompt. A reward of None does not apply to its answer."""

    prompt: Prompt
    answers: list[Answer]
    texts: list[str]
    scores: list[list[float | None]]
    """By reward function and answer."""

    def rewards(self, objective: Objective) -> list[float | None]:
        weights, totals = [reward.weight for reward in objective.rewards], list[float | None]()
        for scores in zip(*self.scores, strict=True):
            terms = [weight * score for weight, score in zip(weights, scores, strict=True) if score is not None]
            totals.append(math.fsum(terms) if terms else None)
        return totals

    def advantages(self, objective: Objective) -> list[float]:
        rewards = self.rewards(objective)
        if len(set(known := [reward for reward in rewards if reward is not None])) < 2:
            return [0.0] * len(rewards)
        mean, scale = statistics.fmean(known), statistics.stdev(known) + LEAST_SPREAD
        scale = scale if objective.divide_by_spread else 1
        return [0.0 if reward is None else (reward - mean) / scale for reward in rewards]


def means_of(groups: list[Group], objective: Objective) -> dict[str, float | None]:
    """Over all their answers."""
    columns: dict[str, Sequence[float | None]] = {"reward": [r for group in groups for r in group.rewards(objective)]}
    for number, name in enumerate(reward_columns(objective.rewards)):
        columns[name] = [score for group in groups for score in group.scores[number]]
    answers = [answer for group in groups for answer in group.answers]
    columns |= {"answer_tokens": [len(each.ids) for each in answers], "cut_off": [each.is_cut_off for each in answers]}
    known = {name: [value for value in values if value is not None] for name, values in columns.items()}
    return {name: statistics.fmean(values) if values else None for name, values in known.items()}


class Answering:
    """All ranks make the same calls, and all get all groups."""

    def __init__(self, spec: RunSpec, rank: int = 0, ranks: int = 1) -> None:
        self._objective, self._seed, self._rank, self._ranks = spec.engine.objective, spec.engine.seed, rank, ranks
        self._at_once = self._objective.answers_at_once(spec.engine.train.first_batch_size)
        self._prompts, self._stops = Prompts(spec.data), set(stop_ids(spec.engine))
        self._decoder = decoder_of(Path(spec.data.tokenizer))
        self._rewards = Rewards(self._objective.rewards, spec.settings.resources.hang_minutes * 60)

    def sampled(self, with_model: WithModel, documents: list[Span], step: int, gather: Gather) -> list[Group] | None:
        """A group for each prompt of a training step. None if a signal has come."""
        size, temperature = self._objective.group_size, self._objective.temperature
        return self._groups(with_model, documents, gather, size, temperature, step - 1)

    def likeliest(self, with_model: WithModel, documents: list[Span], step: int, gather: Gather) -> list[Group] | None:
        """One answer each, made of the likeliest tokens, with the weights after this step."""
        return self._groups(with_model, documents, gather, 1, 0, step)

    def close(self) -> None:
        self._rewards.close()

    def _groups(
        self, with_model: WithModel, documents: list[Span], gather: Gather, size: int, temperature: float, done: int
    ) -> list[Group] | None:
        numbers, per_batch = range(len(documents)), self._at_once // size
        batches = [numbers[first : first + per_batch] for first in numbers[::per_batch]]

        def own_groups(model: Any, pulse: Callable[[], None]) -> dict[int, Group]:
            groups = {}
            for batch in batches[self._rank :: self._ranks]:
                prompts = [self._prompts.read(documents[number]) for number in batch]
                draws = np.array([[self._stream(done, number, each) for each in range(size)] for number in batch])
                sampled = sample(model, [prompt.ids for prompt in prompts], draws, temperature, self._stops, pulse)
                for number, prompt, answers in zip(batch, prompts, sampled, strict=True):
                    ids = [answer.ids for answer in answers]
                    texts = self._decoder.decode_batch(ids)
                    call = Call(prompt.asked, prompt.fields, texts, ids, done, derive_seed(self._seed, done, number))
                    groups[number] = Group(prompt, answers, texts, self._rewards.score(call, pulse))
            return groups

        by_rank = with_model(lambda model: work_together(partial(own_groups, model), gather))
        if isinstance(by_rank, NoBatch):
            raise by_rank
        return by_rank and [by_rank[number // per_batch % self._ranks][number] for number in numbers]

    def _stream(self, steps_done: int, prompt: int, answer: int) -> np.ndarray:
        return np.random.default_rng([self._seed, steps_done, prompt, answer]).random(self._objective.max_new_tokens)
