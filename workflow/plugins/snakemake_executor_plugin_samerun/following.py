"""One thread that waits for all of a call's training jobs and Slurm jobs. Both executors use it."""

import os
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from snakemake.deployment.conda import Conda
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.real import RealExecutor

from training.errors import in_plain_words
from training.launch.actions import PLAN_VARIABLE, FrozenAction, action_of_log
from training.launch.slurm.queue import QUEUE
from training.launch.slurm.side_job import SideJobWaiter
from training.launch.terminal.board import BOARD
from training.launch.waiting import Waiter
from training.store.files import write_text

# With many runs a round is real work, and a longer rest leaves the core to them.
REST_PER_WORK, LONGEST_REST_SECONDS = 10, 2


class Follower:
    def __init__(self, executor: Any, round_seconds: float) -> None:
        """A round reads files. The queue decides how often Slurm is asked."""
        self._executor, self._round_seconds = executor, round_seconds
        self._waits: dict[Waiter | SideJobWaiter, Callable[[Exception | None], None]] = {}
        self._closed, self._thread = threading.Event(), threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        BOARD.is_fed = QUEUE.backs_off = True

    def action_of(self, job: Any) -> FrozenAction | None:
        """None for a user's own rule."""
        file = Path(os.getenv(PLAN_VARIABLE, "/"), f"{action_of_log(job.log)}.json")
        return FrozenAction.read(file) if file.exists() and not job.is_group() else None

    def activation_of(self, job: Any) -> str | None:
        workflow = self._executor.workflow
        if workflow.deployment_settings.deployment_method and job.conda_env:
            return Conda(prefix_path=workflow.conda_base_path).shellcmd(job.conda_env.address, ":")
        return None

    def follow(self, job: Any, action: FrozenAction, side_job: SideJobWaiter | None = None) -> None:
        """Without a `side_job`, the action is to wait for a step of training."""
        executor, info = self._executor, SubmittedJobInfo(job)
        executor.workflow.async_run(job.prepare())
        RealExecutor.report_job_submission(executor, info)  # not the executor's own, which would poll the job too

        def on_end(error: Exception | None) -> None:
            try:
                if not error:
                    action.write_receipt()
            except OSError as failure:
                error = failure
            try:
                if error:
                    show_failure(action, error)
            finally:
                (executor.report_job_error if error else executor.report_job_success)(info)

        if not action.function:
            on_end(None)
        elif side_job:
            self._waits[side_job] = on_end
        else:
            write_text(Path(job.log[0]), f"`samerun logs {action.run}` shows what the training job has printed.\n")
            run, step, launcher = (action.arguments[key] for key in ("run", "step", "launcher"))
            self._waits[Waiter(Path(run), step, launcher, self.activation_of(job))] = on_end

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        while self._waits:
            self._waits.popitem()[0].cancel()

    def _watch(self) -> None:
        work = 0.0
        while not self._closed.wait(max(self._round_seconds, min(REST_PER_WORK * work, LONGEST_REST_SECONDS))):
            before = time.thread_time()
            for awaited in list(self._waits):
                try:
                    is_over, error = not self._closed.is_set() and awaited.poll(), None
                except Exception as failure:  # one run's trouble must not end the watch over the others
                    is_over, error = True, failure
                if is_over:
                    with suppress(OSError):  # such as a terminal that is gone
                        self._waits.pop(awaited)(error)
            work = time.thread_time() - before


def show_failure(action: FrozenAction, error: Exception) -> None:
    message = in_plain_words(error) or "".join(traceback.format_exception(error))
    if action.run and action.stage == "train":
        BOARD.update(action.run, state="failed", message=None, eta_seconds=None, tokens_per_second=None)
    elif action.run and not any(words in message for words in (action.label, f"run {action.run}")):
        message = f"could not {action.label}: {message}"
    BOARD.say(f"error: {message}")
