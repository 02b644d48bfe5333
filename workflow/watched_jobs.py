"""What the executors of both profiles do with a job that only has to be waited for."""

import traceback
from collections.abc import Callable
from typing import Any

from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo

from training.errors import UserError, in_plain_words
from training.launch.watcher import Awaited, Watcher
from training.plan.actions import Action
from training.plan.plan import Planner
from training.store.files import write_text
from training.terminal.board import BOARD

FindAction = Callable[[str, Any], tuple[Planner, Action]]
"""Gives the action of a rule's job, from the rule's name and the job's wildcards."""


def watch(executor: Any, watcher: Watcher, job: Any, awaited: Awaited) -> None:
    executor.workflow.async_run(job.prepare())
    planner, action = executor.find(job.name, job.wildcards)
    executor.workflow.scheduler.submit_callback(job)
    job.register()

    def on_end(error: Exception | None) -> None:
        try:
            if not error and action.stage == "train":
                write_text(planner.receipt(action), "")
        except OSError as failure:
            error = UserError(f"{planner.receipt(action)}: {failure.strerror}")
        try:
            if error:
                show_failure(action, error)
        finally:
            (executor.report_job_error if error else executor.report_job_success)(SubmittedJobInfo(job))

    watcher.add(awaited, on_end)


def show_failure(action: Action, error: Exception) -> None:
    message = _explain(error)
    if action.spec and action.stage == "train":
        BOARD.update(action.spec.name, state="failed", message=None, eta_seconds=None, tokens_per_second=None)
    elif action.spec and not any(words in message for words in (action.label, f"run {action.spec.name}")):
        message = f"could not {action.label}: {message}"
    BOARD.say(f"error: {message}")


def _explain(error: Exception) -> str:
    return in_plain_words(error) or "".join(traceback.format_exception(error))
