"""Scores answers in a process of their own, in which a reward can hang, crash or set alarms and harm no rank."""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from training.engine.grpo import reward_functions
from training.engine.grpo.reward_functions import Call
from training.engine.loop.feed import NoBatch
from training.settings.rewards import Reward

POLL_SECONDS = 0.1
# For loading the user's files; and at most for one answer, in the search for the one on which a reward has hung.
START_SECONDS, ONE_ANSWER_SECONDS = 600, 60
SHOWN_CHARACTERS = 1000


class Rewards:
    def __init__(self, rewards: list[Reward], patience_seconds: float) -> None:
        self._rewards, self._patience = rewards, patience_seconds
        self._process: subprocess.Popen[bytes] | None = None

    def score(self, call: Call, pulse: Callable[[], None]) -> list[list[float | None]]:
        """By reward, a score for each answer. None means that it does not apply. `pulse` is called while waiting."""
        found = []
        for number in range(len(self._rewards)):
            if isinstance(scores := self._ask(number, call, self._patience, pulse), str):
                raise self._failure(number, call, scores, pulse)
            found.append(scores)
        return found

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._connection.close()
            self._process = None

    def _failure(self, number: int, call: Call, problem: str, pulse: Callable[[], None]) -> NoBatch:
        """The reward gets each answer alone, to find the one that it fails on."""
        blamed: Any = call.texts
        for text, ids in zip(call.texts, call.ids, strict=True):
            alone = call._replace(texts=[text], ids=[ids])
            if isinstance(self._ask(number, alone, min(self._patience, ONE_ANSWER_SECONDS), pulse), str):
                blamed = text
                break
        name = self._rewards[number].function.rpartition("/")[2]
        return NoBatch(
            f"objective.rewards: {name} {problem}, on the prompt {call.prompt!r:.{SHOWN_CHARACTERS}} and "
            f"the answer{'s' * isinstance(blamed, list)} {blamed!r:.{SHOWN_CHARACTERS}}"
        )

    def _ask(self, number: int, call: Call, seconds: float, pulse: Callable[[], None]) -> Any:
        """The scores, or what went wrong."""
        try:
            if not self._process and (problem := self._start(pulse)):
                return problem
            return self._exchange((number, call), seconds, pulse)
        except BaseException:  # the answer to this call must not be taken for that to the next
            self.close()
            raise

    def _start(self, pulse: Callable[[], None]) -> str | None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", reward_functions.__name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "0"},
            )
        return self._exchange(self._rewards, START_SECONDS, pulse)

    def _exchange(self, request: Any, seconds: float, pulse: Callable[[], None]) -> Any:
        with suppress(EOFError, ConnectionError):
            self._connection.send(request)
            # Counted in polls and not by the clock, which goes on while Slurm suspends a job.
            for _ in range(round(seconds / POLL_SECONDS) + 1):
                pulse()
                if self._connection.poll(POLL_SECONDS):
                    return self._connection.recv()
            self.close()
            return f"gave no result in {seconds / 60:.3g} minutes (resources.hang_minutes)"
        self.close()
        return "ended its process"
