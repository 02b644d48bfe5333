"""`executor: samerun`: Slurm, with one thread that follows all of samerun's jobs.

Snakemake's Slurm executor needs a process for each run that trains, waits for ever for a job that is preempted or
forgotten, and loses one whose sbatch times out. It still gets a user's own rules.

Snakemake imports every plugin at every start, so samerun itself is imported only once this one is in use.
"""

import asyncio
import os
import shlex
from pathlib import Path
from typing import Any

from snakemake_executor_plugin_slurm import Executor as SlurmExecutor
from snakemake_executor_plugin_slurm import ExecutorSettings, common_settings

__all__ = ["Executor", "ExecutorSettings", "common_settings"]


class Executor(SlurmExecutor):
    def __init__(self, workflow: Any, logger: Any) -> None:
        from snakemake_executor_plugin_samerun.following import Follower
        from training.launch.slurm.commands import of_enclosing_job

        for name in of_enclosing_job(os.environ):  # else the base class would drop the site's variables with them
            del os.environ[name]
        super().__init__(workflow, logger)
        self._follower = Follower(self, round_seconds=0.5)

    def run_jobs(self, jobs: list[Any]) -> None:
        actions = {job: self._follower.action_of(job) for job in jobs}
        if others := [job for job, action in actions.items() if not action]:
            super().run_jobs(others)
        for job, action in actions.items():
            if action:
                self.run_job_pre(job)
                self._follower.follow(job, action, None if action.stage == "train" else self._side_job(job, action))

    def shutdown(self) -> None:
        self._follower.close()
        super().shutdown()

    async def sleep(self) -> None:
        """The base class's thread would hold up the end of a call for its whole pause."""
        for _ in range(10 * int(self.next_seconds_between_status_checks)):
            if self.wait:
                await asyncio.sleep(0.1)

    def _side_job(self, job: Any, action: Any) -> Any:
        from training.launch.slurm.sbatch import MORE_WORDS, RESOURCE_NAMES
        from training.launch.slurm.side_job import SideJobWaiter

        request = {option: job.resources.get(name) for option, name in RESOURCE_NAMES.items()}
        request |= {"nodes": 1, "cpus-per-task": job.resources.get("cpus_per_task") or job.threads}
        request[MORE_WORDS] = shlex.join(shlex.split(job.resources.get("slurm_extra") or ""))
        settings = self.workflow.executor_settings
        flags = {"qos": settings.qos, "reservation": settings.reservation, "exclude": settings.exclude_failed_nodes}
        request |= {option: value for option, value in flags.items() if value}
        chosen = self.workflow.resource_settings.overwrite_resources.get(job.name, {})
        action.estimated = [key for key in action.estimated if key not in chosen and RESOURCE_NAMES[key] not in chosen]
        retries = self.workflow.execution_settings.retries
        return SideJobWaiter(action, request, Path(job.log[0]), retries, self._follower.activation_of(job))
