"""The plan of one call: the actions that are still to do, and their frozen copy from which every job runs."""

import shlex
import shutil
import subprocess
import uuid
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic_core import to_json

from training.errors import UserError, notify
from training.fingerprint import fingerprint
from training.launch.actions import PLAN_FILE, FrozenAction
from training.launch.shell import import_from
from training.launch.slurm import containers
from training.plan.actions import STAGES, Action, Undecided, with_needs
from training.plan.code import Snapshot
from training.plan.code_changes import protect
from training.plan.graph import Graph, publication_key
from training.plan.halving.comparisons import Comparison, decide_halvings, loss_at, no_loss
from training.plan.halving.pauses import pause_runs
from training.plan.inputs import Inputs
from training.plan.publication import Publication
from training.plan.runs import PlannedRun, RunPlanner
from training.results.files import RECEIPTS
from training.results.restore import repairs
from training.settings.experiment import Experiment
from training.settings.resources import Container
from training.settings.run import Settings
from training.settings.user_code import file_of
from training.store.checkpoints import Checkpoint
from training.store.evaluation_history import note_evaluation_code, note_validations
from training.store.experiments import Membership
from training.store.files import write_json, write_text
from training.store.migrations.reasons import corrected_runs
from training.store.run.inventory import Inventory
from training.store.run.spec import RunSpec
from training.store.store import Store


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
    superseded: list[Checkpoint] = field(default_factory=list)
    """Runs that an upgrade has made stale. They are pinned, so that `gc` leaves them."""
    publication: Publication | None = None

    @property
    def is_final(self) -> bool:
        """False if another plan follows its goals: because it is not decided, or ends with a halving or a fit."""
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
        return [notice for run in self.runs.values() for notice in run.notices]


class Planner:
    """Holds the settings and the source as they were at its creation, however often it plans."""

    def __init__(self, experiment: Experiment, launcher: str = "local") -> None:
        self.experiment, self.launcher = experiment, launcher
        self.store = Store(experiment.store)
        self.results = experiment.results.absolute()
        self._has_restored = False
        self._inputs: Inputs | None = None
        self._containers: dict[str, Container | None] = {}
        self.store.require_known_format()
        runs = experiment.runs.values()
        probed = {file_of(probe.function) or "" for run in runs for probe in run.monitor.probes.values()}
        filters = {file for run in runs for source in run.data.sources.values() for file in source.filter_files()}
        self.snapshot = Snapshot(self.store, probed.union(filters, *(run.user_files() for run in runs)))
        self.folder = self.store.root / "plans" / uuid.uuid4().hex[:20]

    def receipt(self, action: Action) -> Path:
        return self.experiment.results / RECEIPTS / f"{action.id}.json"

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
        only = only if set(only) <= set(runs) else ()  # a run that waits for a mixture needs the whole search
        runs, comparisons = pause_runs(runs, decide_halvings(runs), set(only or runs))
        graph = Graph(runs, self.folder, self.launcher)
        entries = planner.preparer.entries | planner.inputs.downloads | {run.spec.check for run in runs.values()}
        entries |= planner.mixtures.entries
        entries |= {entry for run in runs.values() for entry in (run.rehearsal, run.spec.references) if entry}
        plan = Plan([], True, runs, graph.specs(), entries, superseded=list(self._superseded(runs, planner.inputs)))
        if comparisons:
            plan.goals = [self._halve(comparison, graph) for comparison in comparisons]
            return plan
        if planner.mixtures.open and not only:
            drawn = [graph.spec_file(runs[name].spec) for name in planner.mixtures.drawn]
            plan.goals = planner.mixtures.actions(drawn, graph.until_jobs_end(graph.all_results))
            return plan
        plan.publication = Publication(graph, self.snapshot, self.results, self.experiment.swept)
        stale, plan.done = (graph.until_jobs_end(graph.all_results), []) if only else plan.publication.of_all()
        plan.goals = stale + graph.services
        return plan

    def current_runs(self) -> list[Inventory]:
        """For commands that look at runs. If they cannot be placed right now: the runs as last planned."""
        try:
            runs = self._run_planner().plan(self.experiment.runs)
            return [run.stored for run in pause_runs(runs, decide_halvings(runs), runs)[0].values()]
        except Undecided:
            pass
        except UserError as error:
            if not self.member.registration.runs:
                raise
            notify(f"warning: {error}")
        return [Inventory(spec) for spec in self._last_planned() if spec.store == self.store.root]

    def _last_planned(self) -> Iterator[RunSpec]:
        return filter(None, (RunSpec.read_if_sound(self.store.root / file) for file in self.member.registration.runs))

    def _run_planner(self) -> RunPlanner:
        store = Store(self.store.root)  # a fresh one, which has not yet seen what is there
        self._inputs, self._containers = Inputs(self.experiment, store), {}
        return RunPlanner(self._inputs, self.snapshot, self.results, self.member, _git_state(Path.cwd()))

    def _superseded(self, runs: dict[str, PlannedRun], inputs: Inputs) -> Iterator[Checkpoint]:
        """The next plan compares with these runs, so each gets its notice once."""
        specs = {name: run.spec for name, run in runs.items()}
        for old, why, how_to_keep in corrected_runs(self._last_planned(), specs, inputs.is_one_split):
            head, why = old.trajectory.head(), f"run {old.name}: {why}"
            assert head
            protect(head, specs[old.name].settings.on_code_change, why, how_to_keep)
            stays = f"The old run stays until you delete {head.pin}"
            runs[old.name].notices.append(f"{why}, so it is trained anew. {stays}; {how_to_keep}")
            yield head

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
            if not graph.results[run.spec.name] and loss_at(run.stored, step, comparison.ranking) is None:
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
            on_cpus = all(run.resources.device == "cpu" for run in self.experiment.runs.values())
            write_json(self.folder / PLAN_FILE, {"code": str(self.snapshot.folder), "on_cpus": on_cpus})
            if self._inputs:
                self._inputs.save()
            for run in {run.choice.lineage: run for run in plan.runs.values()}.values():
                run.choice.write(self.snapshot.files)
                note_evaluation_code(run.choice.lineage, self.snapshot.names["evaluation"])
            for spec in plan.specs:
                note_validations(spec.trajectory.lineage, spec.validations)
            for checkpoint in plan.superseded:
                write_text(checkpoint.pin, "")
            claims = [self._write_run(spec) for spec in plan.specs]
            for action in plan.actions + plan.done:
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
        if self.store.name_of(released) in self.member.registration.uses:  # the claim's name in format 1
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
        frozen = self.frozen(action)
        frozen.file.parent.mkdir(parents=True, exist_ok=True)
        frozen.file.write_bytes(to_json(frozen, by_alias=True))
        resources = action.resources if self.launcher == "slurm" and STAGES[action.stage].queued else None
        container = self._container(resources.container) if resources and action.stage != "hash" else None
        on_gpus = bool(resources and resources.device == "cuda" and action.stage == "evaluate" and action.arguments)
        start = containers.side_job_python(container, python, self.snapshot.folder, gpus=on_gpus)
        command = shlex.join([*start, "-m", "training.launch.actions", str(frozen.file)])
        lines = [*(resources.setup if resources else []), import_from(self.snapshot.folder), f"exec {command}"]
        frozen.script.write_text("\n".join(lines) + "\n", encoding="utf-8")

    def frozen(self, action: Action) -> FrozenAction:
        record = {"entries": list(map(self.store.name_of, action.entries)), "contents": action.contents}
        return FrozenAction(
            file=self.folder / f"{action.id}.json",
            stage=action.stage,
            label=action.label,
            run=action.spec.name if action.spec else None,
            function=f"training.{STAGES[action.stage].function}" if action.arguments else None,
            arguments=action.arguments,
            receipt=self.receipt(action).absolute(),
            record={key: value for key, value in record.items() if value},
            code=self.snapshot.folder,
            estimated=action.estimated_limits(),
            most_minutes=action.resources.minutes if action.resources else None,
        )

    def _container(self, written: Container | None) -> Container | None:
        """With the mounts that side jobs need."""
        if (key := repr(written)) not in self._containers:
            files = self._inputs.stamps if self._inputs else ()
            self._containers[key] = containers.with_folders(written, [self.store.root, self.results], files)
        return self._containers[key]


@cache
def _git_state(folder: Path) -> dict[str, Any] | None:
    if not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    described = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout.strip()
    return {"commit": described.removesuffix("-dirty"), "dirty": described.endswith("-dirty")} if described else None
