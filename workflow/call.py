"""One call of Snakemake: reads the settings, holds the lock, and plans again after each checkpoint."""

import atexit
import gc
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from job_graph import JobGraph
from outcome import put_on_board, relay_queued_jobs, show_outcome, stop_training
from snakemake.exceptions import IncompleteCheckpointException
from targets import run_targets

from training.errors import UserError, in_plain_words, notify
from training.launch import jobs
from training.launch.actions import PLAN_VARIABLE
from training.launch.devices import settle_devices
from training.launch.side_jobs import IDLE_BYTES
from training.launch.slurm.admission import require_admission
from training.launch.slurm.sbatch import Request
from training.launch.terminal.board import BOARD
from training.launch.waiting import OWNER_VARIABLE
from training.plan.actions import STAGES, Action
from training.plan.plan import Plan, Planner
from training.settings.experiment import Experiment, load_experiment, site_defaults

STOCK_SLURM, OWN_SLURM = "slurm", "samerun"


class Call:
    """Nothing is read until the graph is built, since only then does Snakemake know its executor."""

    def __init__(self, workflow: Any, config: dict[str, Any], rules: Any, checkpoints: Any, environments: Path) -> None:
        self._workflow, self._rules, self._checkpoints, self._environments = workflow, rules, checkpoints, environments
        self._files, self._overrides = list(workflow.config_settings.configfiles), workflow.config_settings.config
        if config and config != workflow.config_settings.overwrite_config:  # from a Snakefile that uses this one
            if workflow.configfiles and config == workflow.config:
                self._files = [file for file in workflow.configfiles if file not in self._files] + self._files
            else:
                self._overrides = dict(config)
        self.wants_report = self._interrupted = self._has_asked_slurm = False
        self.is_dry = workflow.output_settings.dryrun
        self._graphs: list[JobGraph] = []
        # A large plan and its jobs live to the end, so searching them for garbage, then or before, only takes time.
        gc.set_threshold(1_000_000)
        atexit.register(gc.freeze)
        sys.setrecursionlimit(max(sys.getrecursionlimit(), 20_000))  # Snakemake walks a chain of jobs recursively

    @property
    def graph(self) -> JobGraph:
        last = self._graphs[-1].plan if self._graphs else None
        if last is None or (not last.is_final and all(map(self._has_run, last.goals))):
            self._graphs.append(self._plan(last))
        return self._graphs[-1]

    def action(self, stage: str, job: str) -> Action | None:
        graphs = (self.graph, *reversed(self._graphs))
        return next((action for graph in graphs if (action := graph.actions.get(f"{stage}/{job}"))), None)

    def slurm_request(self, stage: str, job: str) -> Request:
        """Elsewhere than on Slurm, only the least memory that any job takes."""
        action = self.action(stage, job) if self._on_slurm else None
        return action.slurm_request() if action and action.resources else {"mem": IDLE_BYTES >> 20}

    def default_resource(self, name: str) -> Any:
        """From --default-resources, unless that is a formula."""
        defaults = self._workflow.resource_settings.default_resources if self._on_slurm else None
        return defaults[name].value if defaults and name in defaults and not defaults[name].is_evaluable() else None

    @cached_property
    def environment(self) -> str:
        on_gpus = any(run.resources.device == "cuda" for run in self.planner.experiment.runs.values())
        os.environ["SAMERUN_CONDA"] = str(self._environments / ("gpu.yaml" if on_gpus else "cpu.yaml"))
        return os.environ["SAMERUN_CONDA"]

    @cached_property
    def planner(self) -> Planner:
        planner = Planner(self._experiment(), "slurm" if self._on_slurm else "local")
        if not self._only_looks:
            self._lock(planner.results)
            planner.open_store()
            signal.signal(signal.SIGINT, self._interrupt)
            atexit.register(self._on_exit)
        if self._executor == "samerun-local":  # the limit is for clusters, and its timer holds up the end of a call
            self._workflow.scheduling_settings.max_jobs_per_timespan = None
        if self._executor != OWN_SLURM:  # which waits for all runs in one thread
            self._workflow.localrules(self._rules.train.rule.name)
        os.environ.update({PLAN_VARIABLE: str(planner.folder), OWNER_VARIABLE: str(os.getpid())})
        return planner

    @cached_property
    def only(self) -> set[str]:
        """The runs that the targets name. Empty if there is another target, which may come to need any run."""
        typed = self._workflow.dag_settings.targets
        named = run_targets(typed).values()
        for target in named:
            target.require_in(self.planner.experiment)
        return {target.run for target in named} if len(named) == len(typed) else set()

    @property
    def _executor(self) -> str | None:
        return self._workflow.executor_plugin and self._workflow.executor_plugin.name

    @property
    def _on_slurm(self) -> bool:
        return self._executor in (STOCK_SLURM, OWN_SLURM)

    @property
    def _only_looks(self) -> bool:
        return self._executor in (None, "dryrun", "touch")

    @property
    def uses_conda(self) -> bool:
        return any(method.name == "CONDA" for method in self._workflow.deployment_settings.deployment_method)

    def _experiment(self) -> Experiment:
        launcher, files = "slurm" if self._on_slurm else "local", [Path(os.path.relpath(file)) for file in self._files]
        written = load_experiment(files, self._overrides, site_defaults(launcher))
        experiment = settle_devices(written, launcher, own_torch=not self.uses_conda, strict=not self._only_looks)
        devices = {(run.resources.device, experiment.runs[name].resources.device) for name, run in written.runs.items()}
        if self._on_slurm and ("auto", "cpu") in devices:
            notify("warning: training on CPUs, since the partition has no GPUs or torch is no CUDA build")
        return experiment

    def _lock(self, results: Path) -> None:
        """Snakemake's own lock outlives a kill; this one ends with the process."""
        results.mkdir(parents=True, exist_ok=True)
        self._held = FileLock(results / ".lock", blocking=False, thread_local=False)
        try:
            self._held.acquire()
        except Timeout:
            raise UserError(f"another Snakemake is working on {results}; see `samerun status`") from None

    def _has_run(self, action: Action) -> bool:
        try:
            getattr(self._checkpoints, action.stage).get(experiment=self.planner.experiment.name, job=action.key)
        except IncompleteCheckpointException:
            return False
        return True

    def _plan(self, last: Plan | None) -> JobGraph:
        planner = self.planner
        plan = planner.plan(self.only)
        if last and (again := {goal.id for goal in last.goals} & {goal.id for goal in plan.goals}):
            raise UserError(f"job {min(again)} has run, and the store still lacks its result")
        queues = any(STAGES[action.stage].queued or action.stage == "train" for action in plan.actions)
        if self._on_slurm and queues and not self._has_asked_slurm:
            self._has_asked_slurm = True
            require_admission(plan.to_train(planner.experiment))
        python = None if self._only_looks else "python" if self.uses_conda else sys.executable
        if python:
            planner.freeze(plan, python)
            put_on_board(planner, plan, self.only)
        elif not plan.is_final:
            notify(f"what is stale will be known only after this: {plan.goals[0].label}")
        if plan.decided:
            outdated = jobs.outdated_jobs(
                planner.store, planner.member.id, planner.results, plan.specs, planner.launcher
            )
            for notice in (*plan.notices, *outdated):
                BOARD.say(notice)
        return JobGraph(planner, plan, python)

    def _interrupt(self, *_: Any) -> None:
        self._interrupted = True
        raise KeyboardInterrupt

    def _on_exit(self) -> None:
        if self._interrupted:
            stop_training(self.planner)
        elif self._graphs:
            if self._executor == STOCK_SLURM:
                relay_queued_jobs(self.planner, [action for graph in self._graphs for action in graph.plan.actions])
            chosen = self._workflow.dag_settings
            with plain_exit():
                is_cut_short = bool(chosen.until or chosen.omit_from)
                show_outcome(self.planner, self._graphs[-1].plan, self.only, self.wants_report, is_cut_short)


@contextmanager
def plain_exit() -> Iterator[None]:
    """Snakemake would wrap an input function's exception in a traceback or, if the output exists, pass it over."""
    try:
        yield
    except Exception as error:
        notify(f"error: {in_plain_words(error) or traceback.format_exc()}")
        os._exit(1)
