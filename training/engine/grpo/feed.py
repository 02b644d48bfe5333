"""Batches of the model's own answers, for the loop that trains on any other batch."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist

from training.data.batches.samples import NO_LOSS, MicroBatch, Sampled
from training.engine.between_ranks import Gather
from training.engine.engine import Engine
from training.engine.grpo.groups import Answering, Group, means_of
from training.engine.grpo.sampler import Answer
from training.engine.loop.feed import Batch, Feed
from training.settings.objective import Objective
from training.settings.rewards import reward_columns
from training.store.checkpoints import ANSWERS
from training.store.hashes import require_unchanged
from training.store.run.spec import RunSpec


class Row(NamedTuple):
    prompt: list[int]
    answer: Answer
    advantage: float


_EMPTY_ROW = Row([0], Answer(), 0)


class AnswerFeed(Feed):
    def __init__(self, spec: RunSpec, engine: Engine, gather: Gather) -> None:
        super().__init__(spec, engine.micro_batches)
        self._engine, self._objective, self._gather = engine, spec.engine.objective, gather
        self._answering = Answering(spec, dist.get_rank(), dist.get_world_size())
        self._made: dict[tuple[int, int], MicroBatch] = {}
        """Of the step last taken, those of all ranks."""
        self._start = None
        if self._objective.needs_starting_model:
            with engine.with_starting_weights():
                self._start = engine.copy_of_shards()
            require_unchanged(spec.read_in_place)

    def take(self, step: int) -> Batch | None:
        objective, engine = self._objective, self._engine
        prompts = [sample[0] for sample in self.rows(step)[:: objective.group_size]]
        if not (groups := self._answering.sampled(engine.run_with_whole_weights, prompts, step, self._gather)):
            return None
        rows, terms = training_rows(groups, objective)
        layouts = [engine.micro_batches(step, rank) for rank in range(dist.get_world_size())]
        self._made = {(first, count): stack(rows[first : first + count]) for each in layouts for first, count in each}
        if not self._add_references(layouts):
            return None
        tokens = sum(len(group.prompt.ids) + len(answer.ids) - 1 for group in groups for answer in group.answers)
        own, table = self.read_part(step, engine.micro_batches(step)), list(_table(groups, objective))
        return Batch(own, terms, tokens, self.positions(step), _metrics(groups, objective), {ANSWERS: table})

    def read_part(self, step: int, layout: list[tuple[int, int]]) -> list[MicroBatch]:
        return [self._made[part] for part in layout]

    def trial_batch(self, step: int) -> MicroBatch:
        """Each prompt, answered with a part of itself."""
        prompts = super().trial_batch(step).input_ids.tolist()
        answers = [ids[: self._objective.max_new_tokens] for ids in prompts]
        return stack([Row(ids, Answer(own, [0] * len(own)), 1) for ids, own in zip(prompts, answers, strict=True)])

    def _add_references(self, layouts: list[list[tuple[int, int]]]) -> bool:
        """The starting model's log-probabilities, if there is a KL term. False if a signal has come."""
        if self._start is None:
            return True
        with self._engine.with_shards(self._start):
            for parts in zip_longest(*layouts):
                own = self._engine.log_probs(self._made.get(parts[dist.get_rank()]), self._objective.temperature)
                if (everyone := self._gather(own)) is None:
                    break
                for part, reference in zip(filter(None, parts), everyone, strict=False):
                    sampled = self._made[part].sampled
                    assert sampled
                    self._made[part] = replace(self._made[part], sampled=sampled._replace(reference=reference))
        return everyone is not None


def training_rows(groups: list[Group], objective: Objective) -> tuple[list[Row], int]:
    """Also the tokens that the loss is averaged over. A row that would add nothing to the gradient is left empty."""
    rows, terms = [], 0
    for group in groups:
        for answer, advantage in zip(group.answers, group.advantages(objective), strict=True):
            counts = not (answer.is_cut_off and objective.leave_out_cut_off)
            has_diverged = not np.isfinite(answer.log_probs).all()  # the loss has to show it
            is_needed = has_diverged or (counts and (advantage or objective.beta))
            rows.append(Row(group.prompt.ids, answer, advantage) if is_needed else _EMPTY_ROW)
            terms += counts * len(answer.ids)
    return rows, terms


def stack(rows: list[Row]) -> MicroBatch:
    shape = len(rows), max(len(prompt) + max(len(answer.ids) - 1, 0) for prompt, answer, _ in rows)
    input_ids, targets = np.zeros(shape, np.int64), np.full(shape, NO_LOSS, np.int64)
    for number, (prompt, answer, _) in enumerate(rows):
        inputs = prompt + answer.ids[:-1]
        input_ids[number, : len(inputs)] = inputs
        targets[number, len(inputs) - len(answer.ids) : len(inputs)] = answer.ids
    advantages = np.array([advantage for _, answer, advantage in rows for _ in answer.ids], np.float32)
    log_probs = np.array([each for row in rows for each in row.answer.log_probs], np.float32)
    return MicroBatch(input_ids, targets, None, sampled=Sampled(advantages, log_probs, reference=log_probs))


def _metrics(groups: list[Group], objective: Objective) -> dict[str, float | None]:
    answers = [answer for group in groups for answer in group.answers]
    return means_of(groups, objective) | {
        "entropy": sum(answer.entropy for answer in answers) / sum(len(answer.ids) for answer in answers),
        "groups_without_spread": sum(not any(group.advantages(objective)) for group in groups) / len(groups),
    }


def _table(groups: list[Group], objective: Objective) -> Iterator[dict[str, Any]]:
    """Texts are written as JSON, which keeps each on one line and is no formula. A group's first row has the prompt."""
    names = [name.removeprefix("reward_") for name in reward_columns(objective.rewards)]
    for number, group in enumerate(groups, 1):
        rewards, advantages = group.rewards(objective), group.advantages(objective)
        for index, (answer, text, *scores) in enumerate(zip(group.answers, group.texts, *group.scores, strict=True)):
            yield {
                "group": number,
                "reward": rewards[index],
                "advantage": advantages[index],
                "tokens": len(answer.ids),
                "cut_off": int(answer.is_cut_off),
                "rewards": json.dumps(dict(zip(names, scores, strict=True))),
                "prompt": "" if index else json.dumps(group.prompt.text, ensure_ascii=False),
                "answer": json.dumps(text, ensure_ascii=False),
            }
