"""What users are told of a run's audits, from the notes of its attempts."""

from collections.abc import Iterable
from typing import Any

from training.store.attempts import Attempt, findings_in

PASSED, FAILED = "audits", "failed-audit"


def passed_by(attempt: Attempt, last_step: int) -> list[dict[str, Any]]:
    """The step and the time of each. An attempt of another run may have gone on along its own way."""
    return [each for each in attempt.note(PASSED).get("steps", []) if each["step"] <= last_step]


def faults_in(attempts: Iterable[Attempt]) -> list[dict[str, Any]]:
    return findings_in(attempts, FAILED, "faults")


def news(attempts: Iterable[Attempt]) -> list[str]:
    lines = (
        f"At step {fault['step']}, an audit found that {fault['finding']}."
        + f" The run went back to step {fault['back_to']}." * (fault["back_to"] is not None)
        for fault in faults_in(attempts)
    )
    return list(dict.fromkeys(lines))
