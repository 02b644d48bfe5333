"""One call of Snakemake: gives it the plan's actions as jobs, and handles what happens around them."""

import atexit
import gc
import inspect
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from executor import take_over_slurm
from filelock import FileLock, Timeout
from local_executor import take_over_local
from logger_plugin import take_over_terminal
from run_overview import print_outcome, put_on_board
from targets import NO_SUCH_FILE, RunTarget, mark_current, mark_stale, require_run, run_targets

from training.errors import UserError, in_plain_words, notify
from training.launch import jobs
from training.launch.devices import settle_devices
from training.launch.local_actions import MODEL_STAGES, LocalActions
from training.launch.slurm.admission import require_admission
from training.launch.waiting import OWNER_VARIABLE
from training.plan.actions import Action
from training.plan.plan import Plan, Planner
from training.plan.publication import run_action_key
from training.plan.stages import STAGES
from training.settings.experiment import SITE_DEFAULTS, load_experiment
from training.without_snakemake import report_so_far

RUN_ACTION = 'bash "$SAMERUN_PLAN/{rule}/{wildcards.key}.sh" {output:q}'


class Session:
    """Nothing is read until the DAG is built, since only then does Snakemake know its executor."""

    def __init__(self, workflow: Any, checkpoints: Any, environments: Path) -> None:
        self._workflow, self._checkpoints, self._environments = workflow, checkpoints, environments
        self.stages = {name: stage._asdict() for name, stage in STAGES.items()}
        os.environ["SAMERUN_STAGES"] = json.dumps(self.stages)
        # A dry run would spend a sixth of its time on filling in commands that it never runs.
        self.command = None if workflow.output_settings.dryrun else RUN_ACTION
        # Rules are made before Snakemake says what its targets are.
        self.folder_targets = {word: each for word, each in run_targets(sys.argv[1:]).items() if not each.is_model}
        self._wants_report = False
        self._announced: set[str] = set()
        self._plan: Plan | None = None
        self._actions: dict[str, Action] = {}
        self._interrupted = self._failed = self._has_asked_slurm = False
        self._terminal, self._local = take_over_terminal(workflow), LocalActions()
        take_over_slurm(self._find)
        gc.set_threshold(100_000)  # a large plan and its jobs live to the end, and need not be searched for garbage
        sys.setrecursionlimit(max(sys.getrecursionlimit(), 20_000))  # Snakemake walks a chain of jobs recursively

    def next_decisions(self, wildcards: Any) -> list[str]:
        """Lists the actions that the plan waits for all at once, so that they run side by side."""
        plan = self._current_plan()
        return [] if plan.is_final else self._receipts(plan.goals)

    def goals(self, wildcards: Any) -> list[str]:
        self._wants_report = True
        plan = self._final_plan()
        return self._receipts(plan.goals + plan.done)

    def run_folder(self, target: RunTarget) -> Callable[[Any], list[str]]:
        def inputs(wildcards: Any) -> list[str]:
            self._require_run(target)
            plan = self._final_plan()
            assert plan.publication
            goals = self._receipts(plan.goals if self._only else [])
            if plan.publication.has_run(target.run):
                return [*goals, f"{target.folder}/manifest.json"]
            return goals + self._receipts([self._add(plan.publication.of_run(target.run))])

        return inputs

    def model_needs(self, wildcards: Any) -> list[str]:
        target = RunTarget(wildcards.experiment, wildcards.run)
        if target.experiment != self._planner.experiment.name and Path(target.model).exists():
            return [NO_SUCH_FILE]
        self._require_run(target)
        mark_stale(self._workflow.dag, target.model)  # until the final plan says otherwise
        publication = self._final_plan().publication
        assert publication
        action = self._add(publication.of_run(target.run, for_model=True))  # also for --forceall
        if publication.has_model(target.run):
            mark_current(self._workflow.dag, target.model)
            return []
        return self._receipts(action.needs)

    def model_action(self, wildcards: Any) -> str:
        return f"publish_run/{run_action_key(wildcards.run, True)}"

    def needs(self, stage: str) -> Callable[[Any], list[str]]:
        return _with_signature(lambda wildcards: self._receipts(self._action(stage, wildcards).needs))

    def label(self, stage: str) -> Callable[[Any], str]:
        return _with_signature(lambda wildcards: self._action(stage, wildcards).label)

    @property
    def environment(self) -> Callable[[Any], str] | None:
        return (lambda wildcards: self._environment) if self._uses_conda else None

    @cached_property
    def _environment(self) -> str:
        on_gpus = any(run.resources.device == "cuda" for run in self._planner.experiment.runs.values())
        os.environ["SAMERUN_CONDA"] = str(self._environments / ("gpu.yaml" if on_gpus else "cpu.yaml"))
        return os.environ["SAMERUN_CONDA"]

    def on_start(self) -> None:
        def interrupt(*_: Any) -> None:
            self._interrupted = True
            raise KeyboardInterrupt

        signal.signal(signal.SIGINT, interrupt)
        if self._executor == "local":  # the limit is for clusters, and its timer holds up the end of a call
            self._workflow.scheduler.job_rate_limiter = None
        if self._terminal and (self._runs_own_processes or self._on_slurm):
            self._terminal.go_live(stages_have_logs=self._runs_own_processes)

    def on_error(self) -> None:
        self._failed = True
        if self._terminal:
            self._terminal.end_live()

    @property
    def _executor(self) -> str | None:
        return self._workflow.executor_plugin and self._workflow.executor_plugin.name

    @property
    def _on_slurm(self) -> bool:
        return self._executor == "slurm"

    @property
    def _only_looks(self) -> bool:
        return self._executor in (None, "dryrun", "touch")

    @property
    def _uses_conda(self) -> bool:
        return any(method.name == "CONDA" for method in self._workflow.deployment_settings.deployment_method)

    @property
    def _runs_own_processes(self) -> bool:
        """With a software environment to enter first, it is Snakemake that starts this machine's jobs."""
        return not self._workflow.deployment_settings.deployment_method

    @cached_property
    def _planner(self) -> Planner:
        given = self._workflow.config_settings
        site = SITE_DEFAULTS if self._on_slurm and SITE_DEFAULTS.exists() else None
        launcher = "slurm" if self._on_slurm else "local"
        with _plain_exit():
            written = load_experiment([Path(os.path.relpath(file)) for file in given.configfiles], given.config, site)
            experiment = settle_devices(written, launcher, own_torch=not self._uses_conda, strict=not self._only_looks)
            planner = Planner(experiment, launcher)
            if not self._only_looks:
                self._lock(planner.results)
                planner.open_store()
                atexit.register(self._on_exit)
                if self._runs_own_processes:
                    take_over_local(self._find, self._local)
        settled = zip(written.runs.values(), experiment.runs.values(), strict=True)
        if self._on_slurm and any(
            (run.resources.device, now.resources.device) == ("auto", "cpu") for run, now in settled
        ):
            notify("warning: training on CPUs, since the partition has no GPUs or torch is no CUDA build")
        os.environ.update({"SAMERUN_PLAN": str(planner.folder), OWNER_VARIABLE: str(os.getpid())})
        return planner

    def _lock(self, results: Path) -> None:
        """Snakemake's own lock outlives a kill; this one ends with the process."""
        results.mkdir(parents=True, exist_ok=True)
        self._held = FileLock(results / ".lock", blocking=False, thread_local=False)
        try:
            self._held.acquire()
        except Timeout:
            raise UserError(f"another Snakemake is working on {results}; see `samerun status`") from None

    @cached_property
    def _only(self) -> set[str]:
        """The runs that the targets name. Empty if there is another target, which may come to need any run."""
        typed = self._workflow.dag_settings.targets
        named = run_targets(typed).values()
        for target in named:
            self._require_run(target)
        return {target.run for target in named} if len(named) == len(typed) else set()

    @property
    def _python(self) -> str:
        return "python" if self._uses_conda else sys.executable

    def _require_run(self, target: RunTarget) -> None:
        with _plain_exit():
            require_run(target, self._planner.experiment)

    def _add(self, action: Action) -> Action:
        """One that is not in the plan, since only some targets need it."""
        if action.id not in self._actions:
            self._actions[action.id] = action
            self._planner.receipt(action).unlink(missing_ok=True)
            if not self._only_looks:
                self._planner.write_action(action, self._python)
        return action

    def _final_plan(self) -> Plan:
        while not (plan := self._current_plan()).is_final:
            for action in plan.goals:  # raises until the action has run, after which Snakemake asks again
                getattr(self._checkpoints, action.stage).get(experiment=self._planner.experiment.name, key=action.key)
            self._plan = None
        return plan

    def _current_plan(self) -> Plan:
        if self._plan is None:
            planner = self._planner
            with _plain_exit():
                self._plan = plan = planner.plan(self._only)
                if self._on_slurm and not self._has_asked_slurm and any(STAGES[a.stage].queued for a in plan.actions):
                    self._has_asked_slurm = True
                    require_admission(plan.to_train(planner.experiment))
                if not self._only_looks:
                    planner.freeze(plan, self._python)
                    self._warm_up(plan)
                    put_on_board(planner, plan, self._only)
            self._actions |= {action.id: action for action in (*plan.actions, *plan.done)}
            for action in plan.actions:
                planner.receipt(action).unlink(missing_ok=True)  # the store lacks what it vouches for
            self._announce(plan)
        return self._plan

    def _warm_up(self, plan: Plan) -> None:
        if self._runs_own_processes and not self._on_slurm:
            on_cpus = all(run.resources.device == "cpu" for run in self._planner.experiment.runs.values())
            stages = {action.stage for action in plan.actions} if plan.decided else MODEL_STAGES
            self._local.warm_up(self._planner.snapshot.folder, stages, on_cpus=on_cpus)

    def _announce(self, plan: Plan) -> None:
        if self._only_looks and not plan.is_final:
            notify(f"what is stale will be known only after this: {plan.goals[0].label}")
        if not plan.decided:
            return
        planner = self._planner
        for notice in (
            *plan.notices,
            *jobs.outdated_jobs(planner.store, planner.member.id, planner.results, plan.specs, planner.launcher),
        ):
            if notice not in self._announced:
                self._announced.add(notice)
                notify(notice)

    def _find(self, stage: str, wildcards: Any) -> tuple[Planner, Action]:
        return self._planner, self._action(stage, wildcards)

    def _action(self, stage: str, wildcards: Any) -> Action:
        return self._actions[f"{stage}/{wildcards.key}"]

    def _receipts(self, actions: list[Action]) -> list[str]:
        return [str(self._planner.receipt(action)) for action in actions]

    def _on_exit(self) -> None:
        planner = self._planner
        self._local.close()
        if self._interrupted:
            self._stop_training()
            return
        folder = self._wants_report and (self._rescue_report() if self._failed else planner.results)
        if self._plan:
            print_outcome(self._plan, self._only)
        if folder and (report := folder / "report.html").exists():
            print(f"Report: {report.absolute()}")

    def _rescue_report(self) -> Path | None:
        """One run's failure must not cost the others their report. Returns the folder that has a current one."""
        plan = self._plan
        if plan is None or not any(spec.job.attempts() for spec in plan.specs):
            return None
        reports = [self._planner.receipt(action) for action in plan.goals if action.stage == "report"]
        if plan.is_final and all(receipt.exists() for receipt in reports):
            return self._planner.results
        with _plain_exit():
            return report_so_far(self._planner, [run.spec for run in plan.runs.values()])

    def _stop_training(self) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if live := list(jobs.own_live_jobs(self._planner.store, self._planner.member.id, self._planner.results)):
            notify("saving and stopping the training; press Ctrl-C again to leave without waiting for that")
            jobs.stop(live)
            notify("training is saved and stopped; the same command goes on from there")


def _with_signature(function: Any) -> Any:
    """Snakemake works it out anew for each job otherwise, which is a sixth of the time that a large sweep takes."""
    function.__signature__ = inspect.signature(function)
    return function


@contextmanager
def _plain_exit() -> Iterator[None]:
    """Snakemake would wrap any exception from an input function, even SystemExit, in a traceback."""
    try:
        yield
    except Exception as error:
        if not (message := in_plain_words(error)):
            raise
        notify(f"error: {message}")
        os._exit(1)
