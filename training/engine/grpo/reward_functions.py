"""The rewards as functions, called as TRL calls them. Run as a module, this is the process that calls them."""

import asyncio
import ctypes
import inspect
import math
import random
import re
import signal
import sys
import traceback
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from training.data.reading.fields import BadRecord, lookup
from training.errors import UserError
from training.settings.rewards import Reward
from training.settings.user_code import load_definition

PR_SET_PDEATHSIG = 1  # from Linux's prctl.h


@dataclass(frozen=True)
class TrainerState:
    global_step: int
    """The steps done."""

    @property
    def max_steps(self) -> int:
        raise AttributeError("a longer run shares the steps of a shorter one, so a reward may not use `max_steps`")


class Call(NamedTuple):
    """Answers to one prompt."""

    prompt: str | list[dict[str, Any]]
    fields: dict[str, Any]
    texts: list[str]
    ids: list[list[int]]
    steps_done: int
    seed: int

    def arguments(self, function: Callable[..., Any]) -> dict[str, Any]:
        """Those that the function takes."""
        is_chat = isinstance(self.prompt, list)
        arguments: dict[str, Any] = {
            name: [deepcopy(value) for _ in self.texts]  # a reward may change what it is given
            for name, value in (self.fields | {"prompts": self.prompt}).items()
        }
        arguments |= {
            "completions": [[{"role": "assistant", "content": text}] if is_chat else text for text in self.texts],
            "completion_ids": self.ids,
            "trainer_state": TrainerState(self.steps_done),
            "log_metric": _ignore,
            "log_extra": _ignore,
        }
        parameters = inspect.signature(function).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return {name: value for name, value in arguments.items() if takes_all or name in parameters}


def exact_match(field: str, pattern: str | None, call: Call) -> list[float | None]:
    """None for a record without a right answer."""

    def given(text: str) -> str | None:
        if not pattern:
            return text.strip()
        found = list(re.finditer(pattern, text))
        return (found[-1][min(found[-1].re.groups, 1)] or "").strip() if found else None

    right = lookup(call.fields, field)
    values = [each for each in (right if isinstance(right, list) else [right]) if each is not None]
    # A column of numbers is stored as floats as soon as one has a fraction, and then has 42.0 for 42.
    values += [int(each) for each in values if isinstance(each, float) and each.is_integer()]
    accepted = {str(each).strip() for each in values} - {""}
    return [float(given(text) in accepted) if accepted else None for text in call.texts]


def check_reward(reward: Reward, key: str, call: Call) -> None:
    """Loads it, and looks whether the record has what it needs."""
    try:
        if reward.field:
            lookup(call.fields, reward.field)
        elif not reward.pattern:
            function = load_definition(reward.function, f"{key}.function")
            inspect.signature(function).bind(**call.arguments(function))
    except BadRecord as problem:
        raise UserError(f"{key}.field: {problem}") from None
    except TypeError as problem:
        given = ", ".join(["prompts", "completions", "completion_ids", *call.fields])
        raise UserError(f"{key}.function: {problem}. It is called with these keywords: {given}") from None


def serve(connection: Connection, rewards: list[Reward]) -> None:
    """Answers each (number of a reward, call) with its scores, or with what went wrong as text."""
    with asyncio.Runner() as runner:
        functions = [_function(reward, runner) for reward in rewards]
        connection.send(None)
        while True:
            number, call = connection.recv()
            try:
                connection.send(_as_scores(functions[number](call), len(call.texts)))
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                where = "" if place.filename == __file__ else f" (line {place.lineno}, in {place.name})"
                connection.send(f"raised {type(error).__name__}: {error}{where}")


def _function(reward: Reward, runner: asyncio.Runner) -> Callable[[Call], Any]:
    if reward.field:
        return partial(exact_match, reward.field, reward.pattern)
    if pattern := reward.pattern:
        return lambda call: [bool(re.search(pattern, text)) for text in call.texts]
    import torch  # slow, and so only here. It must be seeded even for a reward that first imports it in a call.

    own = load_definition(reward.function, "objective.rewards")

    def call_own(call: Call) -> Any:
        random.seed(call.seed)
        np.random.seed(call.seed % 2**32)
        torch.manual_seed(call.seed)
        result = own(**call.arguments(own))
        return runner.run(result) if inspect.iscoroutine(result) else result

    return call_own


def _as_scores(returned: Any, count: int) -> list[float | None] | str:
    if isinstance(returned, str | dict) or not hasattr(returned, "__len__") or len(returned) != count:
        return f"returned {returned!r:.80} in place of a list with a number for each of {count} answer(s)"
    scores = [None if each is None else float(each) for each in returned]
    return next((f"returned {each}" for each in scores if each is not None and not math.isfinite(each)), scores)


def _ignore(*_: Any, **__: Any) -> None:
    pass


if __name__ == "__main__":
    if sys.platform == "linux":  # so that a reward that hangs does not outlive its job
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    to_trainer = Connection(int(sys.argv[1]))
    try:
        serve(to_trainer, to_trainer.recv())
    except EOFError:
        sys.exit()
