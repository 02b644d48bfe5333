"""Whether a job starts again after an attempt has ended: always with progress, and a few times without."""

import time
from typing import Any

from training.store.attempts import Attempt
from training.store.files import write_text
from training.store.run.spec import RunSpec
from training.trainer.diagnosis import has_no_room, no_room

FINAL_REASONS = ("finished", "diverged", "stopped")
# These come back at once, so only an attempt that got somewhere earns another.
LASTING_FAULTS = ("error", "out of memory", "disk full")
# The cluster's doing, not the run's. They still have a limit, for a job that never gets through its start-up.
NOTICES = ("preempted", "time limit", "interrupted", "regrown")
NOTICES_PER_FAULT = 10


def conclude(spec: RunSpec, attempt: Attempt, interruption: str | None = None) -> bool:
    """Records why the attempt ended, and returns whether to restart. `interruption` is what the scheduler knows."""
    without_a_word: dict[str, Any] = {"reason": "disk full", "message": no_room(spec)} if has_no_room(spec) else {}
    attempt.fence()
    reason, fault = attempt.note("ending").get("reason"), attempt.first_fault() or without_a_word
    if reason in ("warned", "terminated"):
        reason = interruption or "preempted"
    elif reason is None:
        stopped = "stopped" if spec.job.stop_request.exists() else None
        reason = stopped or interruption or fault.get("reason", "crashed")
    log = str(attempt.log(fault.get("rank", 0)))
    attempt.write_note(
        "ending", reason=reason, ended=time.time(), message=fault.get("message"), log=log, concluded=True
    )
    return reason not in FINAL_REASONS and may_start(spec)


def _known_ending(attempt: Attempt) -> dict[str, Any]:
    """If KILL came before it was concluded, the notice of the scheduler says why."""
    ending = attempt.note("ending")
    return ending if ending.get("concluded") else ending | attempt.note("notice")


def may_start(spec: RunSpec) -> bool:
    """False if the job was told to stop or has failed too often; the cause is then in its failure file."""
    job, trajectory = spec.job, spec.trajectory.current()
    progress = (len(trajectory.rollbacks), trajectory.resume_step())
    if job.stop_request.exists() or job.failure.exists() or job.refusal.exists():
        return False
    token, endings = job.submission.get("token"), []
    for attempt in reversed(job.attempts()):
        start = attempt.note("start") | attempt.note("setup")
        if start.get("token") != token or (start.get("rollbacks", progress[0]), start.get("step", 0)) < progress:
            break
        endings.append({"reason": "node failure", "log": attempt.log()} | _known_ending(attempt))
    failures = sum(1 / NOTICES_PER_FAULT if ending["reason"] in NOTICES else 1 for ending in endings)
    if failures < spec.settings.resources.max_restarts + 1 and not (endings and endings[0]["reason"] in LASTING_FAULTS):
        return True
    last = endings[0]
    cause = f"{last['reason']}: {last['message']}" if last.get("message") else last["reason"]
    write_text(job.failure, f"{len(endings)} attempt(s) without progress. Last cause: {cause}. Log: {last['log']}")
    return False
