"""A run as far as it is known before its data has been counted: its tokens, its model and its check."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from training.data.spec import DataSpec
from training.engine.spec import EngineSpec
from training.errors import UserError
from training.plan.code import Snapshot
from training.plan.inputs import Inputs, used_sources
from training.plan.tasks import Task
from training.plan.tokens import PlannedSource, PlannedTokenizer, TokenPlanner
from training.settings.run import Settings
from training.store.fingerprint import fingerprint


@dataclass(frozen=True)
class Prepared:
    settings: Settings
    engine: EngineSpec
    data: DataSpec
    sources: dict[str, PlannedSource]
    tokenizer: PlannedTokenizer
    model_identity: dict[str, Any]
    task_files_identity: Any
    user_code: dict[str, str]

    def source_identities(self, names: list[str]) -> dict[str, str]:
        return {name: self.sources[name].identity for name in names}


class Preparer:
    def __init__(self, inputs: Inputs, snapshot: Snapshot) -> None:
        self._inputs, self._snapshot = inputs, snapshot
        self.tokens = TokenPlanner(inputs, snapshot.generation("tokenize"))
        self._checks: dict[str, Task] = {}

    def prepare(self, settings: Settings, parent: Prepared | None) -> Prepared:
        _require_work_for_all_ranks(settings)
        # Inherited as it is: trained on a later stage's mixture, it would be another tokenizer.
        tokenizer = parent.tokenizer if parent else self.tokens.tokenizer(settings)
        sources = {name: self.tokens.source(settings, name, tokenizer) for name in used_sources(settings)}
        pretrained = self._inputs.model(settings)
        model_identity = settings.model.identity(without=("pretrained", "revision")) | {
            "pretrained": self._inputs.identity(pretrained),
            "peft": settings.peft and settings.peft.identity(),
        }
        user_files = filter(None, (settings.model.user_file(), settings.optimizer.user_file()))
        run = Prepared(
            settings=settings,
            engine=self._engine(settings, tokenizer.folder, pretrained.folder if pretrained else None),
            data=DataSpec(
                settings=settings.data,
                sources={name: source.tokens for name, source in sources.items()},
                tokenizer=str(tokenizer.folder),
                seed=settings.seed,
                global_batch_size=settings.train.global_batch_size,
            ),
            sources=sources,
            tokenizer=tokenizer,
            model_identity=model_identity,
            task_files_identity=self._inputs.identity(self._inputs.task_files(settings)),
            user_code={file: self._snapshot.user_digests[file] for file in user_files},
        )
        if parent:
            _require_same_model(run, parent)
        return run

    def check(self, name: str, run: Prepared) -> Task:
        """Runs that differ only in what studies usually vary, such as the seed and the rate, share it."""
        settings, tasks = run.settings, run.settings.evaluation.tasks
        key = fingerprint(
            settings.data.identity(without=("sources", "skip_steps")),
            run.source_identities(list(run.sources)),
            run.tokenizer.identity,
            run.model_identity,
            settings.train.identity(),
            settings.optimizer.identity(without=("lr", "betas", "eps", "weight_decay")),
            [settings.evaluation.samples, tasks and tasks.names, run.task_files_identity],
            run.user_code,
        )
        entry = self._inputs.store.entry("checks", key, self._snapshot.generation("check", "tokenize"))
        arguments = {"settings": settings, "engine": run.engine, "data": run.data, "entry": entry}
        needs = run.tokenizer.needs + [task for source in run.sources.values() for task in source.needs]
        label = f"check data and model of {name}"
        task = Task("check", key, label, arguments, list(dict.fromkeys(needs)), settings.resources)
        return self._checks.setdefault(key, task)

    def _engine(self, settings: Settings, tokenizer: Path, pretrained: Path | None) -> EngineSpec:
        model, optimizer = settings.model, settings.optimizer
        architecture = model.architecture and self._snapshot.reference(model.architecture, model.user_file())
        optimizer_name = self._snapshot.reference(optimizer.name, optimizer.user_file())
        return EngineSpec(
            model=model.model_copy(update={"architecture": architecture}),
            peft=settings.peft,
            train=settings.train,
            optimizer=optimizer.model_copy(update={"name": optimizer_name}),
            seed=settings.seed,
            sequence_length=settings.data.sequence_length,
            isolate_documents=settings.data.isolate_documents,
            tokenizer=str(tokenizer),
            pretrained=str(pretrained) if pretrained else None,
            devices_per_node=settings.resources.ranks // settings.resources.nodes,
        )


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
