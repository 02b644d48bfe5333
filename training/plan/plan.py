"""The plan of one call: the actions that are still to do, and their frozen copy from which every job runs."""

import shlex
import shutil
import subprocess
import uuid
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic_core import to_json

from training.errors import UserError, notify
from training.fingerprint import fingerprint
from training.launch.shell import import_from
from training.launch.slurm import containers
from training.plan.actions import Action, Undecided, with_needs
from training.plan.code import Snapshot
from training.plan.corrections import Corrections, find_corrections
from training.plan.graph import Graph, publication_key
from training.plan.halving import Comparison, decide_halvings, loss_at, no_loss
from training.plan.inputs import Inputs
from training.plan.pauses import pause_runs
from training.plan.publication import Publication
from training.plan.runs import PlannedRun, RunPlanner
from training.plan.stages import STAGES
from training.results.restore import repairs
from training.run.inventory import Inventory
from training.run.spec import RunSpec
from training.settings.experiment import Experiment
from training.settings.model import file_of
from training.settings.resources import Container
from training.settings.run import Settings
from training.store.evaluation_codes import note_evaluation_code
from training.store.experiments import Membership
from training.store.files import write_text
from training.store.readings import Readings
from training.store.store import Store
from training.store.validation_history import note_validations


@dataclass
class Plan:
    goals: list[Action]
    decided: bool = False
    """False if the goals are only what must run before the rest can be planned."""
    runs: dict[str, PlannedRun] = field(default_factory=dict)
    specs: list[RunSpec] = field(default_factory=list)
    entries: set[Path] = field(default_factory=set)
    """The tokens, checks and downloads in use."""
    done: list[Action] = field(default_factory=list)
    """The last actions of the workflow, if they are not stale."""
    readings: Readings | None = None
    corrections: Corrections = field(default_factory=Corrections)
    publication: Publication | None = None

    @property
    def is_final(self) -> bool:
        """False if another plan follows its goals: because it is not decided, or because it ends with a halving."""
        return self.publication is not None

    @property
    def actions(self) -> list[Action]:
        return with_needs(self.goals)

    def to_train(self, experiment: Experiment) -> list[Settings]:
        """The runs that may need a training job."""
        if not self.decided:
            return list(experiment.runs.values())
        return [run.spec.settings for run in self.runs.values() if run.lacks_steps]

    @property
    def notices(self) -> list[str]:
        return [*self.corrections.notices, *(notice for run in self.runs.values() for notice in run.notices)]


class Planner:
    """Holds the settings and the source as they were at its creation, however often it plans."""

    def __init__(self, experiment: Experiment, launcher: str = "local") -> None:
        self.experiment, self.launcher = experiment, launcher
        self.store = Store(experiment.store)
        self.results = experiment.results.absolute()
        self._has_restored = False
        self._input_files: list[str] = []
        self._containers: dict[str, Container | None] = {}
        self.store.require_known_format()
        runs = experiment.runs.values()
        probed = {file_of(probe.function) or "" for run in runs for probe in run.monitor.probes.values()}
        self.snapshot = Snapshot(self.store, probed.union(*(run.user_files() for run in runs)))
        self.folder = self.store.root / "plans" / uuid.uuid4().hex[:20]

    def receipt(self, action: Action) -> Path:
        return self.experiment.results / ".receipts" / action.id

    @cached_property
    def member(self) -> Membership:
        return Membership(self.store, self.results)

    def open_store(self) -> None:
        """Before the first plan that is going to be carried out."""
        self.store.open_for_writing(across_nodes=self.launcher == "slurm")

    def plan(self, only: Collection[str] = ()) -> Plan:
        """With `only`, the goal is to train, evaluate and export those runs, and nothing that they do not need."""
        try:
            planner = self._run_planner()
            runs = planner.plan(self.experiment.runs)
            self._restore_first(runs)
        except Undecided as undecided:
            return Plan(undecided.actions)
        runs, comparisons = pause_runs(runs, decide_halvings(runs), set(only or runs))
        graph = Graph(runs, self.folder, self.launcher)
        entries = planner.preparer.entries | planner.inputs.downloads | {run.spec.check for run in runs.values()}
        entries |= {entry for run in runs.values() for entry in (run.rehearsal, run.spec.references) if entry}
        corrections = find_corrections(runs, [self.store.root / file for file in self.member.registration.runs])
        plan = Plan([], True, runs, graph.specs(), entries, readings=planner.inputs.readings, corrections=corrections)
        if comparisons:
            plan.goals = [self._halve(comparison, graph) for comparison in comparisons]
            return plan
        plan.publication = Publication(graph, self.snapshot, self.results, self.experiment.swept)
        stale, plan.done = (graph.until_jobs_end(graph.all_results), []) if only else plan.publication.of_all()
        plan.goals = stale + graph.services
        return plan

    def current_runs(self) -> list[Inventory]:
        """For commands that look at runs. If they cannot be placed right now: the runs as last planned."""
        files = self.member.registration.runs
        try:
            runs = self._run_planner(only_looks=True).plan(self.experiment.runs)
            return [run.stored for run in pause_runs(runs, decide_halvings(runs), runs)[0].values()]
        except Undecided:
            pass
        except UserError as error:
            if not files:
                raise
            notify(f"warning: {error}")
        specs = (RunSpec.read_if_sound(self.store.root / file) for file in files)
        return [Inventory(spec) for spec in specs if spec and spec.store == self.store.root]

    def _run_planner(self, *, only_looks: bool = False) -> RunPlanner:
        store = Store(self.store.root)  # a fresh one, which has not yet seen what is there
        inputs = Inputs(self.experiment, store, only_looks=only_looks)
        self._input_files, self._containers = list(inputs.stamps), {}
        return RunPlanner(inputs, self.snapshot, self.results, self.member, _git_state(Path.cwd()))

    def _restore_first(self, runs: dict[str, PlannedRun]) -> None:
        """Once only: what could not be put back is then computed again, or named."""
        specs = [] if self._has_restored else [run.spec for run in runs.values() if any(repairs(run.stored))]
        if specs:
            label = f"put lost files of {len(specs)} run(s) back from the results"
            raise Undecided([Action("restore", self.folder.name, label, {"specs": specs})])

    def _halve(self, comparison: Comparison, graph: Graph) -> Action:
        """It waits for all that the plan does, since nothing may be under way when the next plan is made."""
        runs, step = [graph.runs[name] for name in comparison.runs], comparison.step
        for run in runs:
            if not graph.results[run.spec.name] and loss_at(run.stored, step) is None:
                raise no_loss(run.spec.name, step)
        key = f"{step}-{publication_key([run.spec for run in runs], [])}"
        arguments = {"comparison": comparison, "runs": [graph.spec_file(run.spec) for run in runs]}
        needs = graph.until_jobs_end(graph.all_results)
        return Action("halve", key, f"compare {len(runs)} runs at step {step}", arguments, needs)

    def freeze(self, plan: Plan, python: str) -> None:
        """Writes all that jobs read, and files the claims that keep the store from dropping what they need."""
        self._has_restored |= any(action.stage == "restore" for action in plan.goals)
        with FileLock(self.store.lock):
            self.snapshot.write()
            if plan.readings:
                plan.readings.write()
            for run in {run.choice.lineage: run for run in plan.runs.values()}.values():
                run.choice.write(self.snapshot.files)
                note_evaluation_code(run.choice.lineage, self.snapshot.names["evaluation"])
            for spec in plan.specs:
                note_validations(spec.trajectory.lineage, spec.validations)
            for checkpoint in plan.corrections.superseded:
                write_text(checkpoint.pin, "")
            claims = [self._write_run(spec) for spec in plan.specs]
            for action in plan.actions:
                self.write_action(action, python)
            self._register(plan, [*plan.entries, *claims, self.folder, self.snapshot.folder])

    def _write_run(self, spec: RunSpec) -> Path:
        """Returns the file of its claim."""
        write_text(self.folder / "runs" / f"{spec.name}.json", spec.model_dump_json(by_alias=True))
        claim, released = (
            spec.trajectory.lineage / "claims" / f"{fingerprint(owner, spec.name, spec.trajectory.job_key)}.json"
            for owner in (self.member.id, self.store.name_of(self.results))
        )
        write_text(claim, spec.claim.model_dump_json())
        if self.store.name_of(released) in self.member.registration.uses:  # the first release's name for it
            released.unlink(missing_ok=True)
        return claim

    def _register(self, plan: Plan, entries: list[Path]) -> None:
        uses = set(map(self.store.name_of, entries))
        if not plan.decided:  # what it used before stays in use until it is known what takes its place
            self.member.register(decided=False, uses=sorted(uses.union(self.member.registration.uses)))
            return
        runs = [self.store.name_of(self.folder / "runs" / f"{name}.json") for name in plan.runs]
        # An adoption is kept while its run is left out of the settings, and ends when the run is trained anew.
        placed = tuple(
            f"{run.choice.lineage.parent.name}/{run.choice.lineage.name}/{name}" for name, run in plan.runs.items()
        )
        adoptions = {key: kept for key, kept in self.member.registration.adoptions.items() if key not in placed}
        adoptions |= {key: kept for run in plan.runs.values() for key, kept in run.choice.adoption.items()}
        self.member.register(decided=True, uses=sorted(uses), runs=runs, adoptions=adoptions)

    def write_action(self, action: Action, python: str) -> None:
        arguments = self.folder / f"{action.id}.json"
        arguments.parent.mkdir(parents=True, exist_ok=True)
        arguments.write_bytes(to_json(action.arguments, by_alias=True))
        queued = self.launcher == "slurm" and STAGES[action.stage].queued
        resources = action.resources if queued else None
        container = self._container(resources.container) if resources and action.stage != "hash" else None
        on_gpus = bool(resources and resources.device == "cuda" and action.stage == "evaluate")
        start = containers.side_job_python(container, python, self.snapshot.folder, gpus=on_gpus)
        command = shlex.join([*start, "-m", "training.actions", action.stage, str(arguments)])
        lines = [
            *(resources.setup if resources else []),
            import_from(self.snapshot.folder),
            f'exec {command} "$@"',
        ]
        self.script(action).write_text("\n".join(lines) + "\n", encoding="utf-8")

    def script(self, action: Action) -> Path:
        return self.folder / f"{action.id}.sh"

    def _container(self, written: Container | None) -> Container | None:
        """With the mounts that side jobs need."""
        if (key := repr(written)) not in self._containers:
            self._containers[key] = containers.with_folders(written, [self.store.root, self.results], self._input_files)
        return self._containers[key]


@cache
def _git_state(folder: Path) -> dict[str, Any] | None:
    if not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    described = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout.strip()
    return {"commit": described.removesuffix("-dirty"), "dirty": described.endswith("-dirty")} if described else None
