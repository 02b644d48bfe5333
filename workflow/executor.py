"""Under `--profile slurm`, hands samerun's jobs to one watcher. A user's own rules stay with Snakemake's plugin.

The plugin would wait for ever for a job that is preempted or forgotten, and loses one whose sbatch times out.
"""

import asyncio
import os
import shlex
from typing import Any

from snakemake.deployment.conda import Conda
from snakemake_executor_plugin_slurm import Executor as PluginExecutor
from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry
from watched_jobs import FindAction, watch

from training.launch.slurm import side_job
from training.launch.slurm.environment import of_enclosing_job
from training.launch.slurm.sbatch import MORE_WORDS, Request
from training.launch.waiting import Waiter
from training.launch.watcher import Awaited, Watcher
from training.plan.actions import Action
from training.plan.plan import Planner
from training.plan.stages import STAGES

# Snakemake's resources, by the options of sbatch that they stand for.
RESOURCE_NAMES = {
    "partition": "slurm_partition",
    "account": "slurm_account",
    "qos": "qos",
    "constraint": "constraint",
    "time": "runtime",
    "mem": "mem_mb",
    "gres": "gres",
    "cpus-per-task": "cpus_per_task",
    "clusters": "clusters",
}
MEMORY_GROWTH = 8


class Executor(PluginExecutor):
    find: FindAction

    def __init__(self, workflow: Any, logger: Any) -> None:
        for name in of_enclosing_job(os.environ):  # else the plugin would drop the site's variables with them
            del os.environ[name]
        super().__init__(workflow, logger)
        self._watcher = Watcher(round_seconds=0.5)

    def run_jobs(self, jobs: list[Any]) -> None:
        if others := [job for job in jobs if job.name not in STAGES]:
            super().run_jobs(others)
        for job in jobs:
            if job.name in STAGES:
                self.run_job_pre(job)
                watch(self, self._watcher, job, self._awaited(job, *self.find(job.name, job.wildcards)))

    def shutdown(self) -> None:
        self._watcher.close()
        super().shutdown()

    async def sleep(self) -> None:
        """The plugin's thread would hold up the end of a call for its whole pause."""
        for _ in range(10 * int(self.next_seconds_between_status_checks)):
            if self.wait:
                await asyncio.sleep(0.1)

    def _awaited(self, job: Any, planner: Planner, action: Action) -> Awaited:
        activation = None
        if job.conda_env:
            activation = Conda(prefix_path=self.workflow.conda_base_path).shellcmd(job.conda_env.address, ":")
        if action.stage == "train":
            return Waiter(action.arguments["run"], action.arguments["step"], "slurm", activation)
        assert action.resources
        needs = action.side_job_needs()
        given = getattr(action.resources.jobs, needs.kind)
        estimated = side_job.request(action.resources, given, needs)
        request = self._with_flags(job, estimated)
        ceilings = {
            "time": side_job.longest_minutes(action.resources, estimated),
            "mem": MEMORY_GROWTH * (needs.memory_bytes >> 20),
        }
        chosen = {"time": given.time or "time" in given.sbatch, "mem": given.memory or "mem" in given.sbatch}
        may_grow = {key: most for key, most in ceilings.items() if not chosen[key] and request[key] == estimated[key]}
        script, receipt, retries = (
            planner.script(action),
            planner.receipt(action),
            self.workflow.execution_settings.retries,
        )
        return side_job.SideJobWaiter(action.label, script, receipt, request, may_grow, retries, activation)

    def _with_flags(self, job: Any, request: Request) -> Request:
        """`--set-resources` and the plugin's flags win, and `--default-resources` fills the gaps."""
        named = self.workflow.resource_settings.overwrite_resources.get(job.name, {})
        request, settings = dict(request), self.workflow.executor_settings
        for option, name in RESOURCE_NAMES.items():
            if name in named or (name == "mem_mb" and "mem" in named) or request.get(option) is None:
                request[option] = job.resources.get(name)
        flags = {"qos": settings.qos, "reservation": settings.reservation, "exclude": settings.exclude_failed_nodes}
        extra = " ".join(shlex.split(job.resources.get("slurm_extra") or ""))
        return request | {option: value for option, value in flags.items() if value} | {MORE_WORDS: extra or None}


def take_over_slurm(find: FindAction) -> None:
    Executor.find = staticmethod(find)
    ExecutorPluginRegistry().get_plugin("slurm").executor = Executor
