"""A run as far as it is known before its data has been counted: its tokens, its model and its check."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from training.errors import UserError
from training.fingerprint import fingerprint
from training.plan.actions import Action
from training.plan.code import Snapshot
from training.plan.inputs import Inputs, Located
from training.plan.numerics import Code, code_name
from training.plan.tokens import PlannedSource, PlannedTokenizer, TokenPlanner
from training.settings.holdout import with_holdout_of
from training.settings.resolved import DataSpec, EngineSpec
from training.settings.run import Settings
from training.store.hashes import Stamp
from training.store.migrations.earlier_defaults import as_released
from training.store.migrations.faults import was_checked_wrongly


@dataclass(frozen=True)
class Prepared:
    settings: Settings
    engine: EngineSpec
    data: DataSpec
    sources: dict[str, PlannedSource]
    tokenizer: PlannedTokenizer
    model_identity: dict[str, Any]
    task_files_identity: Any
    objective_identity: dict[str, Any]
    """As part of a fingerprint. Empty for the plain cross-entropy."""
    user_code: Code
    imported_code: Code
    """The local files that the user's code imports."""
    token_code: Code
    continued: tuple[Settings, ...]
    """The earlier runs of which it has taken over everything, by a chain of `load: all`."""

    def source_identities(self, names: list[str]) -> dict[str, str]:
        return {name: self.sources[name].identity for name in names}

    @property
    def selections(self) -> dict[str, Any]:
        """As part of a fingerprint. Empty if the training sources are taken whole."""
        found = {name: source.selection for name, source in self.sources.items() if source.selection}
        return {"selections": found} if found else {}


class Check(NamedTuple):
    action: Action
    entry: Path
    corrects: bool = False
    """Whether it replaces an outdated check, and so decides which stored evaluations still count."""


class Preparer:
    def __init__(self, inputs: Inputs, snapshot: Snapshot) -> None:
        self._inputs, self._snapshot = inputs, snapshot
        self._tokens: dict[str, TokenPlanner] = {}
        self._checks: dict[Path, Action] = {}
        self._data_checks: dict[str, Action] = {}

    @property
    def entries(self) -> set[Path]:
        return {entry for tokens in self._tokens.values() for entry in tokens.entries}

    def prepare(self, settings: Settings, parent: Prepared | None, token_code: Code) -> Prepared:
        _require_work_for_all_ranks(settings)
        if parent and settings.origin and settings.origin.same_holdout:
            settings = settings.model_copy(update={"data": with_holdout_of(settings.data, parent.settings.data)})
        if (code := code_name(token_code)) not in self._tokens:
            self._tokens[code] = TokenPlanner(self._inputs, code, self._snapshot)
        tokens = self._tokens[code]
        # Inherited as it is: trained on this run's own mixture, it would be another tokenizer.
        tokenizer = parent.tokenizer if parent else tokens.tokenizer(settings)
        sources = {name: tokens.source(settings, name, tokenizer) for name in settings.data.used_sources()}
        pretrained, teacher = self._inputs.model(settings), self._inputs.teacher(settings)
        model_identity = settings.model.identity(without=("pretrained", "revision")) | {
            "pretrained": self._inputs.identity(pretrained),
            "peft": settings.peft and settings.peft.identity(),
        }
        objective = settings.objective.identity(without=("teacher_revision",))
        objective["teacher"] = self._inputs.identity(teacher)
        user_code, imported_code = self._snapshot.user_code(settings.user_files())
        engine = self._engine(settings, tokenizer.folder, pretrained, teacher)
        learns_chats = any(sources[name].has_conversations for name in settings.data.training_sources())
        takes_all = settings.origin and settings.origin.load == "all"
        run = Prepared(
            settings=settings,
            engine=_inheriting(engine.model_copy(update={"is_chat_model": learns_chats}), settings, parent),
            data=DataSpec.of(settings, {name: source.tokens for name, source in sources.items()}, tokenizer.folder),
            sources=sources,
            tokenizer=tokenizer,
            model_identity=model_identity,
            task_files_identity=self._inputs.identity(self._inputs.task_files(settings)),
            objective_identity={} if settings.objective.is_plain else {"objective": objective},
            user_code=user_code,
            imported_code=imported_code,
            token_code=token_code,
            continued=(*parent.continued, parent.settings) if parent and takes_all else (),
        )
        if parent:
            _require_same_model(run, parent)
        return run

    def check(self, name: str, run: Prepared) -> Check:
        """Runs on the same data share the action. If they differ only in seed, rate and the like, also the entry."""
        settings, tasks = run.settings, run.settings.evaluation.tasks
        data: list[Any] = [
            run.data.settings.identity(without=("sources", "skip_steps")) | run.selections,
            run.source_identities(list(run.sources)),
            run.tokenizer.identity,
        ]
        key = fingerprint(
            *data,
            run.model_identity,
            as_released(settings.train.identity()),  # so that an upgrade checks nothing again
            settings.optimizer.identity(without=("lr", "betas", "eps", "weight_decay")),
            [settings.evaluation.samples, tasks and tasks.names, run.task_files_identity],
            run.user_code | run.imported_code | run.objective_identity,
        )
        entry = self._inputs.store.entry("checks", key, self.check_code(run.token_code))
        corrected = self._inputs.store.entry("checks", fingerprint(key, "corrected"), entry.name)
        if corrects := corrected.exists() or was_checked_wrongly(settings, run.engine, entry):  # gc takes the wrong one
            key, entry = corrected.parent.name, corrected
        if entry in self._checks:
            return Check(self._checks[entry], entry, corrects)
        surroundings = settings.resources.model_dump(mode="json", include={"container", "setup"})
        unweighted = data[0] | {"mixture": settings.data.training_sources(), "repeats": run.data.repeats}
        shared = fingerprint(unweighted, data[1:], settings.evaluation.samples, entry.name, surroundings)
        if shared not in self._data_checks:
            needs = run.tokenizer.needs + [action for source in run.sources.values() for action in source.needs]
            arguments, needs = {"data": run.data, "runs": []}, list(dict.fromkeys(needs))
            self._data_checks[shared] = Action("check", f"{key}-{entry.name}", "", arguments, needs, settings.resources)
        action = self._checks[entry] = self._data_checks[shared]
        runs = action.arguments["runs"]
        if not self._inputs.store.holds(entry):
            stamps = self.read_in_place(run)
            runs.append({"name": name, "settings": settings, "engine": run.engine, "entry": entry, "stamps": stamps})
            action.entries.append(entry)
            action.key = f"{key if len(runs) == 1 else fingerprint(action.key, key)}-{entry.name}"
        others = f" and {len(runs) - 1} more" if len(runs) > 1 else ""
        action.label = f"check data and model of {runs[0]['name'] if runs else name}{others}"
        return Check(action, entry, corrects)

    def read_in_place(self, run: Prepared) -> dict[str, Stamp]:
        models = self._inputs.stamps_of(*self._inputs.read_in_place(run.settings))
        return models | {path: self._inputs.stamps[path] for path in run.data.token_files}

    def probes(self, settings: Settings) -> dict[str, str]:
        for name, probe in settings.monitor.probes.items():
            file, _, function = probe.function.rpartition(":")
            self._snapshot.user_files[file].require(function, f"monitor.probes.{name}.function")
        return {name: self._snapshot.reference(probe.function) for name, probe in settings.monitor.probes.items()}

    def check_code(self, token_code: Code) -> str:
        return code_name(self._snapshot.codes["check"], token_code)

    def _engine(
        self, settings: Settings, tokenizer: Path, pretrained: Located | None, teacher: Located | None
    ) -> EngineSpec:
        """The user's code is named by its place in the snapshot."""
        spec = EngineSpec.of(settings, tokenizer, *(found.folder if found else None for found in (pretrained, teacher)))
        for section, key in {"model": "architecture", "objective": "name", "optimizer": "name"}.items():
            if (values := getattr(spec, section)).user_file():
                moved = values.model_copy(update={key: self._snapshot.reference(getattr(values, key))})
                spec = spec.model_copy(update={section: moved})
        rewards = [
            reward.model_copy(update={"function": self._snapshot.reference(reward.function)})
            for reward in spec.objective.rewards
        ]
        return spec.model_copy(update={"objective": spec.objective.model_copy(update={"rewards": rewards})})


def _inheriting(engine: EngineSpec, settings: Settings, parent: Prepared | None) -> EngineSpec:
    """A model still speaks as it was taught in an earlier run. With `load: all`, it also trains the same rows."""
    if parent is None or settings.origin is None:
        return engine
    templates = parent.engine.own_templates if settings.origin.load == "all" else engine.own_templates
    taught = engine.taught + [source for source in parent.engine.taught if source not in engine.taught]
    is_chat_model = engine.is_chat_model or parent.engine.is_chat_model
    return engine.model_copy(update={"taught": taught, "own_templates": templates, "is_chat_model": is_chat_model})


def _require_work_for_all_ranks(settings: Settings) -> None:
    train, ranks = settings.train, settings.resources.ranks
    micro_batches = min(train.batch_sizes) // (1 if train.micro_batch_size == "auto" else train.micro_batch_size)
    if ranks % train.context_parallel:
        raise UserError(
            f"train.context_parallel: is {train.context_parallel}, so the number of ranks must be a multiple of it, "
            f"and it is {ranks}; change resources.nodes or resources.devices_per_node"
        )
    if ranks > micro_batches * train.context_parallel:
        raise UserError(
            f"resources: {ranks} ranks, but a step has only {micro_batches} micro-batches, so some would never get "
            "work; use fewer devices, a larger train.global_batch_size or a smaller train.micro_batch_size"
        )
    if not settings.busy_sizes():
        raise UserError(
            f"resources.min_nodes: on no number of nodes from there to {settings.resources.nodes} do the "
            f"{micro_batches} micro-batches of a step give all ranks the same work; change the range or the batch"
        )


def _require_same_model(run: Prepared, parent: Prepared) -> None:
    assert run.settings.origin
    if run.settings.tokenizer != parent.settings.tokenizer:
        raise UserError("from: it must use the tokenizer of the run that it goes on from")
    takes_all = run.settings.origin.load == "all"
    fixed = ("architecture", "settings", "pretrained", "mup", *(("peft", "quantization") if takes_all else ()))
    if changed := [key for key in fixed if run.model_identity.get(key) != parent.model_identity.get(key)]:
        raise UserError(f"from: the model's `{changed[0]}` must be that of the run that it goes on from")
    if takes_all and run.settings.optimizer.name != parent.settings.optimizer.name:
        raise UserError("from: `load: all` needs the same optimizer.name; use `load: weights`")
    is_same_start = parent.engine.sample.has_reference and parent.settings.seed == run.settings.seed
    if takes_all and run.engine.sample.has_reference and not is_same_start:
        raise UserError(
            "from: with `load: all`, a run on pairs keeps the other run's starting model as its reference, so that "
            "one must be on pairs too, with the same seed. To make its result the reference, use `load: weights`"
        )
    all_alike = all(each.objective.samples and each.seed == run.settings.seed for each in run.continued)
    if run.settings.objective.needs_starting_model and not all_alike:
        raise UserError(
            "from: with `load: all`, objective.beta holds the model near the one that the first of these runs started "
            "from, so all must use grpo and the same seed. To hold it near the other run's result, use `load: weights`"
        )
    if not takes_all and parent.settings.peft and parent.settings.peft.method != "lora":
        raise UserError("from: `load: weights` needs a whole model, and only a LoRA adapter can be merged into one")


def changed_sampling(settings: Settings, parent: Settings) -> str | None:
    """With `load: all` a source goes on at its number of samples, which means nothing if it is cut up otherwise."""
    ours, theirs = settings.data, parent.data
    common = [name for name in ours.training_sources() if name in theirs.training_sources()]
    keys = ("sequence_length", "holdout", "dedup", "decontaminate")
    changed = [key for key in keys if getattr(ours, key) != getattr(theirs, key)]
    changed += [
        f"sources.{name}.{key}"
        for name in common
        for key in ("filter", "max_tokens")
        if getattr(ours.sources[name], key) != getattr(theirs.sources[name], key)
    ]
    changed += ["batching"] * any(ours.batching_of(name) != theirs.batching_of(name) for name in common)
    changed = [f"data.{key}" for key in changed]
    changed += ["objective.max_new_tokens"] * (settings.answer_tokens != parent.answer_tokens)
    if not (common and changed):
        return None
    return (
        f"from: with `load: all`, source {common[0]} goes on at the sample where the other run left it, but with "
        f"another {changed[0]} that is another place in the text. Give the source a new name to read it from its "
        "start, or use `load: weights`"
    )
