"""Gives each run its place in the store: from its settings and inputs to its RunSpec."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from training.data.batches.sizes import last_step
from training.data.tokenizing.vocabulary import new_token_ids
from training.engine.loop.rollback import after_all_rollbacks
from training.engine.loop.schedule import build_schedule
from training.errors import UserError, naming_run
from training.fingerprint import fingerprint
from training.plan.actions import Action, Undecided
from training.plan.code import Snapshot
from training.plan.code_changes import Choice, LineageChooser
from training.plan.equivalents import Family, FamilyFinder, TrajectoryIn, progress_in
from training.plan.identity import evaluation_keys, export_key, upload_key, validations
from training.plan.inputs import Inputs
from training.plan.mixture_search import MixtureSearch, in_planning_order
from training.plan.numerics import Code, code_name, token_code
from training.plan.prepared import Check, Prepared, Preparer, changed_sampling
from training.settings.run import Origin, Settings
from training.settings.train import obstacle_to_exact
from training.store.evaluation_history import evaluation_codes
from training.store.experiments import Membership
from training.store.files import read_json
from training.store.migrations.faults import CUT_OFF, MERGED, faults_of
from training.store.retention import Claim, Retention
from training.store.run.inventory import Inventory
from training.store.run.spec import RunSpec, whole_model
from training.store.store import Store
from training.store.trajectory import Trajectory

# Of checkpoints, and of evaluations, in one run. Each is a folder or file, and an item in the plan.
MAX_EVENTS = 1_000_000


@dataclass(frozen=True)
class PlannedRun:
    spec: RunSpec
    prepared: Prepared
    check: Action
    choice: Choice
    store: Store
    rehearsal: Path | None
    """The entry that says that the run fits its GPUs. None if they are not known."""
    notices: list[str]

    @cached_property
    def stored(self) -> Inventory:
        return Inventory(self.spec, self.store)

    @property
    def is_held(self) -> bool:
        """Whether nothing is to be done for it now."""
        return self.spec.goal == self.spec.trajectory.start

    @property
    def lacks_steps(self) -> bool:
        """Whether it is to be trained now."""
        spec = self.spec
        if self.is_held or spec.halved or self.stored.is_trained or self.stored.diverged:
            return False
        return spec.pause_at is None or spec.trajectory.resume_step() < spec.pause_at


class RunPlanner:
    def __init__(
        self, inputs: Inputs, snapshot: Snapshot, results: Path, member: Membership, git: dict[str, Any] | None
    ) -> None:
        self.inputs, self.snapshot, self.results, self.git = inputs, snapshot, results, git
        self.preparer, self.mixtures = Preparer(inputs, snapshot), MixtureSearch(inputs, snapshot.names["check"])
        self._experiment, self._chooser = member.id, LineageChooser(member.registration.adoptions, snapshot.files)
        self._evaluation_codes, self._families = cache(evaluation_codes), FamilyFinder(inputs.store.root / "runs")

    def plan(self, runs: dict[str, Settings]) -> dict[str, PlannedRun]:
        planned: dict[str, PlannedRun] = {}
        uncounted: dict[Action, None] = {}
        specs: dict[str, RunSpec] = {}
        for name in in_planning_order(runs):
            origin, awaits_search = runs[name].origin, uncounted and runs[name].data.mixture_search == "best"
            if (origin and origin.run not in planned) or awaits_search:
                continue
            parent = planned[origin.run] if origin else None
            with naming_run(name):
                if not (settings := self.mixtures.with_weights(name, runs[name], specs)):
                    continue
                tokens = parent.prepared.token_code if parent else self.snapshot.codes["tokens"]
                run = self.preparer.prepare(settings, parent.prepared if parent else None, tokens)
                check = self.preparer.check(name, run)
                if (settings.needs_counts or check.corrects) and not self.inputs.store.holds(check.entry):
                    uncounted[check.action] = None
                else:
                    planned[name] = self._place(name, run, check, parent)
                    specs[name] = planned[name].spec
        if uncounted:
            raise Undecided([replace(action, stage="check_length") for action in uncounted])
        return planned

    def _place(self, name: str, run: Prepared, check: Check, parent: PlannedRun | None) -> PlannedRun:
        settings, store = run.settings, self.inputs.store
        code = run.token_code | self.snapshot.codes["weights"] | run.user_code
        ancestors, start, origin_identity = [], 0, None
        engine_changes: dict[str, Any] = {}
        if parent and settings.origin:
            left = _until_origin(parent.spec, settings.origin)
            ancestors = [left, *parent.spec.ancestors]
            origin_identity = [left.lineage.parent.name, left.planned_name(left.steps), settings.origin.load]
            code |= {"the run it goes on from": left.lineage.name}
            if settings.origin.load == "all":
                start, engine_changes = left.steps, {"pretrained": parent.spec.engine.pretrained}

        def trajectory_in(lineage: Path, its_code: Code) -> Trajectory:
            """A length in epochs follows from the lineage's own tokens."""
            counted = check.entry
            if settings.needs_counts:
                own = counted.with_name(self.preparer.check_code(token_code(its_code)))
                counted = own if store.holds(own) else counted
            return _trajectory(settings, counted, lineage, start)

        family, faults = self._family(run, parent, origin_identity, lambda lineage: trajectory_in(lineage, code))
        if settings.origin and settings.origin.load == "weights":
            engine_changes["pretrained"] = str(whole_model(ancestors[0], is_merged_anew=MERGED in faults))
        if family.train:
            engine_changes["train"] = run.engine.train.model_copy(update=family.train)
        choice = self._chooser.choose(
            name, family.folder, code, run.imported_code, settings.on_code_change, trajectory_in
        )
        trajectory = trajectory_in(choice.lineage, choice.code)
        if choice.adoption and (kept_tokens := token_code(choice.code)) and kept_tokens != run.token_code:
            run = self.preparer.prepare(settings, parent.prepared if parent else None, kept_tokens)
            check = self.preparer.check(name, run)
        spec = self._spec(name, run, check.entry, trajectory, ancestors, engine_changes, faults)
        if run.engine.sample.has_reference:
            start_of = [run.model_identity, run.tokenizer.identity, settings.seed, origin_identity]
            own = store.entry("references", fingerprint(start_of), code_name(choice.code))
            spec = spec.model_copy(update={"references": parent.spec.references if parent and spec.takes_over else own})
        planned = PlannedRun(spec, run, check.action, choice, store, self._rehearsal(spec), list(choice.notices))
        if settings.train.determinism == "auto" and not spec.engine.exact and planned.lacks_steps:
            obstacle = obstacle_to_exact(settings.model, settings.optimizer)
            why = obstacle[1] if obstacle else "the run began at that level"
            planned.notices.append(f"warning: run {name}: train.determinism is {spec.engine.determinism}, since {why}")
        if run.token_code != self.snapshot.codes["tokens"]:
            _require_own_tokens(planned)
        if parent and spec.takes_over and (problem := changed_sampling(settings, parent.spec.settings)):
            if not any(checkpoint.is_format_1 for checkpoint in trajectory.stored()):  # format 1 may hold such a run
                raise UserError(problem)
            planned.notices.append(f"warning: run {name}: {problem}")
        return planned

    def _family(
        self, run: Prepared, parent: PlannedRun | None, origin: Any, trajectory_in: TrajectoryIn
    ) -> tuple[Family, list[str]]:
        """With the faults that set it apart from a wrongly trained run with these settings."""
        faults = faults_of(run.settings, run.engine, parent.spec.settings if parent else None, new_token_ids)
        keeps = run.settings.on_code_change == "keep"
        if faults == [CUT_OFF] or (faults and keeps):
            stored = self._families.find(run, [], origin, trajectory_in)
            if progress_in(stored, run, trajectory_in)[1] and (keeps or not _has_examples_to_leave_out(run)):
                return stored, []
        return self._families.find(run, faults, origin, trajectory_in), faults

    def _spec(
        self,
        name: str,
        run: Prepared,
        checked: Path,
        trajectory: Trajectory,
        ancestors: list[Trajectory],
        engine: dict,
        faults: list[str],
    ) -> RunSpec:
        settings, present = run.settings, self.snapshot.names["evaluation"]
        keys = evaluation_keys(run, present)
        codes = [*self._evaluation_codes(trajectory.lineage), self.snapshot.first_evaluation_code]
        earlier = {code: evaluation_keys(run, code) for code in codes if code != present}
        retention = settings.checkpoint.model_dump()
        if settings.export.which == "best":
            retention["keep_best"] = max(retention["keep_best"], 1)
        claim = Claim(
            trajectory=trajectory,
            checkpoint=Retention(**retention),
            ranked_by=keys.get("validation"),
            ranks_averaged=settings.export.ema,
            ranking=settings.ranking,
            ranked_by_earlier=[each["validation"] for each in earlier.values() if "validation" in each],
        )
        spec = RunSpec(
            name=name,
            settings=settings,
            engine=run.engine.model_copy(update=engine) if engine else run.engine,
            data=run.data,
            claim=claim,
            ancestors=ancestors,
            evaluation_keys=keys,
            earlier_evaluation_keys=earlier,
            validations=validations(run, present),
            faults=faults,
            export_key=export_key(settings, run.engine, keys.get("validation"), self.snapshot.names["export"]),
            check=checked,
            read_in_place=self.preparer.read_in_place(run),
            task_files=self.inputs.stamps_of(self.inputs.task_files(settings)),
            probes=self.preparer.probes(settings),
            provenance=self._provenance(run, trajectory),
            code=self.snapshot.folder,
            store=self.inputs.store.root,
            results=self.results,
            experiment=self._experiment,
        )
        spec.claim.awaited.update(_awaited(spec))
        spec.claim.branches.extend(spec.halving_steps())  # to go on from, and to compare again with other evaluations
        return spec

    def _rehearsal(self, spec: RunSpec) -> Path | None:
        resources = spec.settings.resources
        if not resources.known_gpu:
            return None
        nodes = spec.settings.busy_sizes()[0]
        ranks = nodes * spec.engine.devices_per_node
        allocation = [resources.gpu, nodes, ranks, spec.settings.evaluation.inline]
        key = fingerprint(spec.check.parent.name, allocation, spec.settings.optimizer.backend)
        return self.inputs.store.entry("checks", key, spec.check.name)

    def _provenance(self, run: Prepared, trajectory: Trajectory) -> dict[str, Any]:
        located = {"model": self.inputs.model(run.settings), "tokenizer": self.inputs.tokenizer(run.settings)}
        located["objective.teacher"] = self.inputs.teacher(run.settings)
        for name in run.settings.data.used_sources():
            located[f"data.sources.{name}"] = self.inputs.dataset(name, run.settings.data.sources[name])
        names = self.snapshot.names
        code = {"tokenize": names["tokens"], "train": names["weights"], "evaluate": names["evaluation"]}
        return {
            "fingerprints": {
                "run": fingerprint(trajectory.lineage.parent.name, trajectory.name(trajectory.steps)),
                "tokenizer": fingerprint(run.tokenizer.identity),
                "model": fingerprint(run.model_identity),
                **({"objective": fingerprint(run.objective_identity)} if run.objective_identity else {}),
                "data": run.source_identities(list(run.sources)),
                **run.selections,
                "code": code | run.user_code | run.imported_code,
            },
            "pins": {key: found.origin["commit"] for key, found in located.items() if found and found.origin},
            "git": self.git,
        }


def _has_examples_to_leave_out(run: Prepared) -> bool:
    """Known only once its tokens are there."""
    from training.data.batches.corpus import Corpus  # late: other plans do without NumPy
    from training.data.batches.samples import too_long

    data, sources = run.settings.data, [run.sources[name] for name in run.settings.data.training_sources()]
    if any(source.needs for source in sources):
        return False
    return any(len(too_long(Corpus(source.tokens, data.holdout), data)) for source in sources)


def _require_own_tokens(run: PlannedRun) -> None:
    """A kept run goes on only with the tokens that it began with."""
    prepared, trajectory = run.prepared, run.spec.trajectory
    own = code_name(prepared.token_code)
    is_remade = any(entry.name != own for entry in prepared.data.entries(prepared.settings.data.training_sources()))
    if trajectory.head() and (
        prepared.tokenizer.needs or (is_remade and run.choice.adoption and not run.stored.is_trained)
    ):
        raise UserError(
            "it was kept after an edit of the tokenizing code, and its tokens are no longer in the store. Undo the "
            "edit so that they can be made again, or set `on_code_change: retrain`"
        )


def _until_origin(parent: RunSpec, origin: Origin) -> Trajectory:
    trajectory = parent.trajectory
    step = origin.step or trajectory.steps
    if not trajectory.start < step <= trajectory.steps:
        raise UserError(
            f"from.step: {parent.name} trains steps {trajectory.start + 1} to {trajectory.steps}, not {step}"
        )
    return trajectory.ending_at(step)


def _awaited(spec: RunSpec) -> dict[str, list[int]]:
    awaited = {key: spec.evaluation_steps(split) for split, key in spec.evaluation_keys.items()}
    if spec.settings.upload and spec.settings.upload.checkpoints == "all":
        awaited[upload_key(spec, final=False)] = spec.checkpoint_steps()
    return awaited


def _trajectory(settings: Settings, checked: Path, lineage: Path, start: int) -> Trajectory:
    counts = read_json(checked / "check.json") if settings.needs_counts else {}
    per_epoch = counts.get("batches_per_epoch")
    steps = last_step(settings, start, per_epoch, counts.get("model"))
    if steps <= start:
        raise UserError(f"train.steps: with `load: all` the count goes on, so it must be above from.step ({start})")
    if steps - start < settings.monitor.steps_needed():
        raise UserError(f"monitor: the profiler or FLOP counter needs {settings.monitor.steps_needed()} steps")
    intervals = {
        "checkpoint.every_steps": settings.checkpoint.every_steps,
        "checkpoint.keep_every_steps": settings.checkpoint.keep_every_steps,
        "evaluation.every_steps": settings.evaluation.every_steps,
    }
    for key, every in intervals.items():
        if every and (steps - start) // every > MAX_EVENTS:
            raise UserError(f"{key}: every {every:,} of {steps:,} steps is more than {MAX_EVENTS:,} times; raise it")
    schedule = build_schedule(settings.schedule, settings.optimizer.lr, steps, per_epoch)
    trajectory = Trajectory(
        lineage=lineage,
        start=start,
        steps=steps,
        schedule=tuple(schedule),
        skips=tuple(settings.data.skipped()),
        batch_changes=settings.train.batch_changes,
        rollback=settings.rollback,
    )
    return after_all_rollbacks(trajectory, settings.train)
