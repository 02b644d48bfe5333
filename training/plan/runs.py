"""What identifies each run in the store: from its settings and inputs to its RunSpec."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from training.data.spec import DataSpec
from training.engine.spec import EngineSpec
from training.errors import UserError
from training.plan.code import Snapshot
from training.plan.generations import Generation, choose_generation
from training.plan.inputs import Inputs, used_sources
from training.plan.tasks import Task, Undecided
from training.plan.tokens import PlannedSource, PlannedTokenizer, TokenPlanner
from training.schedule import build_schedule
from training.settings.run import Settings
from training.spec import WHOLE_MODEL, RunSpec, Split, multiples
from training.store.files import read_json
from training.store.fingerprint import fingerprint
from training.store.retention import Claim
from training.store.trajectory import Trajectory


@dataclass(frozen=True)
class Prepared:
    """A run as far as it is known before its data has been counted."""

    settings: Settings
    engine: EngineSpec
    data: DataSpec
    sources: dict[str, PlannedSource]
    tokenizer: PlannedTokenizer
    model_identity: dict[str, Any]
    check: Task

    @property
    def checked(self) -> Path:
        return self.check.arguments["entry"]

    def source_identities(self, names: list[str]) -> dict[str, str]:
        return {name: self.sources[name].identity for name in names}

    def training_data_identity(self) -> dict[str, Any]:
        data = self.settings.data
        unrelated = ("sources", "validation", "test", "skip_steps", "piece_bytes", "repeated_prefixes", "mixture")
        names = data.training_sources()
        weights = [data.mixture[name] for name in names] if isinstance(data.mixture, dict) and len(names) > 1 else None
        documents = self.source_identities(names)  # with their names, which seed each shuffle
        return data.identity(without=unrelated) | {"documents": documents, "weights": weights}


@dataclass(frozen=True)
class PlannedRun:
    spec: RunSpec
    check: Task
    generation: Generation


class RunPlanner:
    def __init__(self, inputs: Inputs, snapshot: Snapshot, results: Path, git: dict[str, Any] | None) -> None:
        self.inputs, self.snapshot, self.results, self.git = inputs, snapshot, results, git
        self.tokens = TokenPlanner(inputs, snapshot.generation("tokenize"))
        self._checks: dict[str, Task] = {}

    def plan(self, runs: dict[str, Settings]) -> dict[str, PlannedRun]:
        prepared: dict[str, Prepared] = {}
        for name, settings in runs.items():
            prepared[name] = self._prepare(name, settings, prepared[settings.origin.run] if settings.origin else None)
        if uncounted := {
            run.check: None for run in prepared.values() if _needs_count(run) and not run.checked.exists()
        }:
            raise Undecided(list(uncounted))
        planned: dict[str, PlannedRun] = {}
        for name, run in prepared.items():
            origin = run.settings.origin
            try:
                if origin:
                    _require_same_model(run, prepared[origin.run])
                planned[name] = self._place(name, run, planned[origin.run].spec if origin else None)
            except UserError as error:
                raise UserError(
                    f"run {name}: {error}" if len(runs) > 1 and not str(error).startswith("run ") else error
                ) from None
        return planned

    def _prepare(self, name: str, settings: Settings, parent: Prepared | None) -> Prepared:
        _require_work_for_all_ranks(settings)
        # Inherited as it is: trained on a later stage's mixture, it would be another tokenizer.
        tokenizer = parent.tokenizer if parent else self.tokens.tokenizer(settings)
        pretrained = self.inputs.model(settings)
        sources = {name: self.tokens.source(settings, name, tokenizer) for name in used_sources(settings)}
        model, optimizer = settings.model, settings.optimizer
        architecture = model.architecture and self.snapshot.reference(model.architecture, model.user_file())
        engine = EngineSpec(
            model=model.model_copy(update={"architecture": architecture}),
            peft=settings.peft,
            train=settings.train,
            optimizer=optimizer.model_copy(
                update={"name": self.snapshot.reference(optimizer.name, optimizer.user_file())}
            ),
            seed=settings.seed,
            sequence_length=settings.data.sequence_length,
            isolate_documents=settings.data.isolate_documents,
            tokenizer=str(tokenizer.folder),
            pretrained=str(pretrained.folder) if pretrained else None,
            devices_per_node=settings.resources.ranks // settings.resources.nodes,
        )
        data = DataSpec(
            settings=settings.data,
            sources={name: source.tokens for name, source in sources.items()},
            tokenizer=str(tokenizer.folder),
            seed=settings.seed,
            global_batch_size=settings.train.global_batch_size,
        )
        model_identity = model.identity(without=("pretrained", "revision")) | {
            "pretrained": self.inputs.identity(pretrained),
            "peft": settings.peft and settings.peft.identity(),
        }
        # Wider than it must be, since a check is cheap, but without what studies vary or the weights ignore.
        tasks = settings.evaluation.tasks
        key = fingerprint(
            settings.data.identity(without=("sources", "skip_steps")),
            {name: source.identity for name, source in sources.items()},
            tokenizer.identity,
            model_identity,
            settings.train.identity(),
            optimizer.identity(without=("lr", "betas", "eps", "weight_decay")),
            [
                settings.evaluation.samples,
                tasks and tasks.names,
                self.inputs.identity(self.inputs.task_files(settings)),
            ],
            self._user_code(settings),
        )
        if key not in self._checks:
            entry = self.inputs.store.entry("checks", key, self.snapshot.generation("check", "tokenize"))
            needs = list(
                dict.fromkeys(tokenizer.needs + [task for source in sources.values() for task in source.needs])
            )
            arguments = {"settings": settings, "engine": engine, "data": data, "entry": entry}
            self._checks[key] = Task(
                "check", key, f"check data and model of {name}", arguments, needs, settings.resources
            )
        return Prepared(settings, engine, data, sources, tokenizer, model_identity, self._checks[key])

    def _user_code(self, settings: Settings) -> dict[str, str]:
        files = filter(None, (settings.model.user_file(), settings.optimizer.user_file()))
        return {file: self.snapshot.user_digests[file] for file in files}

    def _place(self, name: str, run: Prepared, parent: RunSpec | None) -> PlannedRun:
        settings, engine = run.settings, run.engine
        code = self.snapshot.digests["tokenize"] | self.snapshot.digests["train"] | self._user_code(settings)
        ancestors, start, origin_identity = [], 0, None
        if parent and settings.origin:
            left = parent.trajectory.until(settings.origin.step or parent.trajectory.steps)
            if not parent.trajectory.start < left.steps <= parent.trajectory.steps:
                first, last = parent.trajectory.start + 1, parent.trajectory.steps
                raise UserError(f"from.step: {parent.name} trains steps {first} to {last}, not {left.steps}")
            ancestors = [left, *parent.ancestors]
            origin_identity = [left.lineage.parent.name, left.name(left.steps), settings.origin.load]
            code |= {"the run it goes on from": left.lineage.name}
            if settings.origin.load == "all":
                start, engine = left.steps, engine.model_copy(update={"pretrained": parent.engine.pretrained})
            else:
                engine = engine.model_copy(update={"pretrained": str(left.final.results / WHOLE_MODEL)})

        key = fingerprint(_training_identity(run), origin_identity)
        family = _trajectory(run, self.inputs.store.root / "runs" / key, start)
        chosen = choose_generation(name, family, code, settings.on_code_change)
        trajectory = family.model_copy(update={"lineage": chosen.lineage})
        keys = self._evaluation_keys(run)
        checkpoint = settings.checkpoint
        if settings.export.which == "best":
            checkpoint = checkpoint.model_copy(update={"keep_best": max(checkpoint.keep_best, 1)})
        ranked_by = keys.get("validation")
        best_of = [ranked_by, settings.evaluation.every_steps] if settings.export.which == "best" else None
        megatron = [f"{p}.{end}" for s in run.data.sources.values() for p in s.megatron for end in ("bin", "idx")]
        local = [
            path
            for located in (self.inputs.model(settings), self.inputs.tokenizer(settings))
            if located
            for path in located.files
        ]
        spec = RunSpec(
            name=name,
            settings=settings,
            engine=engine,
            data=run.data,
            claim=Claim(trajectory=trajectory, checkpoint=checkpoint, ranked_by=ranked_by),
            ancestors=ancestors,
            evaluation_keys=keys,
            export_key="export-" + fingerprint(settings.export.identity(), best_of, self.snapshot.generation("export")),
            check=run.checked,
            read_in_place={path: self.inputs.stamps[path] for path in map(str, megatron + local)},
            provenance=self._provenance(run, trajectory),
            code=self.snapshot.folder,
            store=self.inputs.store.root,
            results=self.results,
        )
        spec.claim.awaited.update(_awaited(spec))
        return PlannedRun(spec, run.check, chosen)

    def _evaluation_keys(self, run: Prepared) -> dict[Split, str]:
        settings, data = run.settings, run.settings.data
        common = [settings.evaluation.samples, self.snapshot.generation("evaluate")]
        keys: dict[Split, str] = {}
        if settings.evaluates:
            extras = settings.evaluation.identity(without=("every_steps", "at_start", "inline", "micro_batch_size"))
            if extras["tasks"]:
                extras["tasks"]["include_path"] = self.inputs.identity(self.inputs.task_files(settings))
            held_out = data.training_sources() if data.holdout else []
            keys["validation"] = "validation-" + fingerprint(
                run.source_identities(data.validation), held_out, extras, common
            )
        if data.test:
            keys["test"] = "test-" + fingerprint(run.source_identities(data.test), common)
        return keys

    def _provenance(self, run: Prepared, trajectory: Trajectory) -> dict[str, Any]:
        settings, inputs = run.settings, self.inputs
        located = {"model": inputs.model(settings), "tokenizer": inputs.tokenizer(settings)}
        located |= {
            f"data.sources.{name}": inputs.dataset(name, source) for name, source in used_sources(settings).items()
        }
        return {
            "fingerprints": {
                "run": fingerprint(trajectory.lineage.parent.name, trajectory.name(trajectory.steps)),
                "tokenizer": fingerprint(run.tokenizer.identity),
                "model": fingerprint(run.model_identity),
                "data": run.source_identities(list(run.sources)),
                "code": {stage: self.snapshot.generation(stage) for stage in ("tokenize", "train", "evaluate")}
                | self._user_code(settings),
            },
            "pins": {key: found.pin["commit"] for key, found in located.items() if found and found.pin},
            "git": self.git,
        }


def upload_key(spec: RunSpec, *, final: bool) -> str:
    assert spec.settings.upload
    return "upload-" + fingerprint(spec.settings.upload.repo_of(spec.name), final and spec.export_key)


def _awaited(spec: RunSpec) -> dict[str, list[int]]:
    awaited = {key: spec.evaluation_steps(split) for split, key in spec.evaluation_keys.items()}
    upload, checkpoint, way = spec.settings.upload, spec.settings.checkpoint, spec.trajectory
    if upload and upload.checkpoints == "all":
        regular = {
            step
            for n in (checkpoint.every_steps, checkpoint.keep_every_steps)
            for step in multiples(n, way.start, way.steps)
        }
        awaited[upload_key(spec, final=False)] = [*sorted(regular), way.steps]
    return awaited


def _training_identity(run: Prepared) -> dict[str, Any]:
    """All that influences the weights, except the learning rates, skips and length, which name a state."""
    settings = run.settings
    # Outside `exact` these two only change the rounding, like the number of ranks, and may change on a resume.
    rounding = () if run.engine.exact else ("micro_batch_size", "cpu_threads")
    return {
        "seed": settings.seed,
        "tokenizer": run.tokenizer.identity,
        "data": run.training_data_identity(),
        "model": run.model_identity,
        "train": settings.train.identity(without=("steps", "epochs", "tokens", *rounding)),
        "optimizer": settings.optimizer.identity(without=("lr",)),
    }


def _needs_count(run: Prepared) -> bool:
    return bool(run.settings.train.epochs) or run.settings.schedule.name == "epoch_decay"


def _trajectory(run: Prepared, lineage: Path, start: int) -> Trajectory:
    settings = run.settings
    per_epoch = read_json(run.checked / "check.json")["batches_per_epoch"] if _needs_count(run) else None
    steps = settings.last_step(start, per_epoch)
    if steps <= start:
        raise UserError(f"train.steps: with `load: all` the count goes on, so it must be above from.step ({start})")
    if steps - start < settings.monitor.steps_needed():
        raise UserError(f"monitor: the profiler or FLOP counter needs {settings.monitor.steps_needed()} steps")
    schedule = build_schedule(settings.schedule, settings.optimizer.lr, steps, per_epoch)
    return Trajectory(lineage=lineage, start=start, steps=steps, schedule=schedule, skips=settings.data.skipped())


def _require_work_for_all_ranks(settings: Settings) -> None:
    train, ranks = settings.train, settings.resources.ranks
    micro_batches = train.global_batch_size // (1 if train.micro_batch_size == "auto" else train.micro_batch_size)
    if ranks > micro_batches:
        raise UserError(
            f"resources: {ranks} ranks, but a step has only {micro_batches} micro-batches, so some would never get "
            "work; use fewer devices, a larger train.global_batch_size or a smaller train.micro_batch_size"
        )


def _require_same_model(run: Prepared, parent: Prepared) -> None:
    assert run.settings.origin
    if run.settings.tokenizer != parent.settings.tokenizer:
        raise UserError("from: it must use the tokenizer of the run that it goes on from")
    takes_all = run.settings.origin.load == "all"
    fixed = ("architecture", "settings", "pretrained", *(("peft", "quantization") if takes_all else ()))
    if changed := [key for key in fixed if run.model_identity[key] != parent.model_identity[key]]:
        raise UserError(f"from: the model's `{changed[0]}` must be that of the run that it goes on from")
    if takes_all and run.settings.optimizer.name != parent.settings.optimizer.name:
        raise UserError("from: `load: all` needs the same optimizer.name; use `load: weights`")
    if not takes_all and parent.settings.peft and parent.settings.peft.method != "lora":
        raise UserError("from: `load: weights` needs a whole model, and only a LoRA adapter can be merged into one")
