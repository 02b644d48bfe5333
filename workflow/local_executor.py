"""Runs samerun's jobs on this machine without a new Python for each. A user's own rules stay with Snakemake."""

from concurrent.futures import Future
from functools import cached_property
from typing import Any

from snakemake.exceptions import SpawnedJobError
from snakemake.executors.local import Executor as SnakemakeExecutor
from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry
from watched_jobs import FindAction, show_failure, watch

from training.launch.local_actions import LocalActions
from training.launch.waiting import Waiter
from training.launch.watcher import Watcher
from training.plan.stages import STAGES


class LocalExecutor(SnakemakeExecutor):
    find: FindAction
    actions: LocalActions

    @cached_property
    def _watcher(self) -> Watcher:
        return Watcher(round_seconds=0.1)

    def run_job(self, job: Any) -> None:
        if job.name == "train":
            arguments = self.find(job.name, job.wildcards)[1].arguments
            watch(self, self._watcher, job, Waiter(arguments["run"], arguments["step"], "local"))
        else:
            super().run_job(job)

    def run_single_job(self, job: Any) -> Future:
        if job.name not in STAGES:
            return super().run_single_job(job)
        self.workflow.async_run(job.prepare())
        return self.pool.submit(self._run_action, job)

    def cancel(self) -> None:
        self.actions.interrupt()
        self.shutdown()

    def shutdown(self) -> None:
        self._watcher.close()
        super().shutdown()

    def _run_action(self, job: Any) -> None:
        planner, action = self.find(job.name, job.wildcards)
        files = planner.script(action), planner.receipt(action), planner.snapshot.folder
        try:
            self.actions.run(action.label, *files, job.threads, job.resources.get("tmpdir"))
        except Exception as error:
            show_failure(action, error)
            raise SpawnedJobError from None  # Snakemake's word for a failure that has been explained already


def take_over_local(find: FindAction, actions: LocalActions) -> None:
    LocalExecutor.find, LocalExecutor.actions = staticmethod(find), actions
    ExecutorPluginRegistry().get_plugin("local").executor = LocalExecutor
