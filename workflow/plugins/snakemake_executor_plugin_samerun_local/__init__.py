"""`executor: samerun-local`: forks samerun's jobs from a process that has imported torch, and follows its runs.

A user's own rules stay with Snakemake's local executor, and so does everything under `--sdm`.
"""

from concurrent.futures import Future
from pathlib import Path
from typing import Any

from snakemake.exceptions import SpawnedJobError
from snakemake.executors.local import Executor as LocalExecutor
from snakemake.executors.local import common_settings

__all__ = ["Executor", "common_settings"]


class Executor(LocalExecutor):
    def __post_init__(self) -> None:
        from snakemake_executor_plugin_samerun.following import Follower

        from training.launch.actions import action_of_log
        from training.launch.local_actions import LocalActions

        super().__post_init__()
        self._actions = LocalActions()
        self._follower = None if self.workflow.deployment_settings.deployment_method else Follower(self, 0.1)
        if self._follower:
            self._actions.warm_up({action_of_log(job.log).partition("/")[0] for job in self.dag.needrun_jobs()})

    def run_job(self, job: Any) -> None:
        if self._follower and (action := self._follower.action_of(job)) and action.stage == "train":
            self._follower.follow(job, action)
        else:
            super().run_job(job)

    def run_single_job(self, job: Any) -> Future:
        if not (self._follower and (action := self._follower.action_of(job))):
            return super().run_single_job(job)
        self.workflow.async_run(job.prepare())
        return self.pool.submit(self._run_action, job, action)

    def cancel(self) -> None:
        self._actions.interrupt()
        self.shutdown()

    def shutdown(self) -> None:
        if self._follower:
            self._follower.close()
        super().shutdown()
        self._actions.close()

    def _run_action(self, job: Any, action: Any) -> None:
        from snakemake_executor_plugin_samerun.following import show_failure

        try:
            self._actions.run(action, Path(job.log[0]), job.threads, job.resources.get("tmpdir"))
        except Exception as error:
            show_failure(action, error)
            raise SpawnedJobError from None  # Snakemake's word for a failure that has been explained already
