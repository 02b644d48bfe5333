"""Waits for a step of a run. One job trains the whole run, and goes on when this returns."""

from pathlib import Path

from training.launch.waiting import Waiter


def run(run: Path, step: int, launcher: str) -> None:
    Waiter(run, step, launcher).wait()
