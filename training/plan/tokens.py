"""Where tokenizers and tokens are stored, and the tasks that make the missing ones."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from training.data.pieces import cut
from training.data.spec import SourceTokens
from training.plan.inputs import Inputs
from training.plan.tasks import Task
from training.settings.run import Settings
from training.store.fingerprint import fingerprint


@dataclass(frozen=True)
class PlannedTokenizer:
    folder: Path
    identity: Any
    needs: list[Task] = field(default_factory=list)


@dataclass(frozen=True)
class PlannedSource:
    tokens: SourceTokens
    identity: str
    """A fingerprint of the documents, whatever their path and however they are cut into pieces."""
    needs: list[Task] = field(default_factory=list)


class TokenPlanner:
    """Runs that read the same files with the same tokenizer share the entries and the tasks."""

    def __init__(self, inputs: Inputs, generation: str) -> None:
        self.inputs, self._generation = inputs, generation
        self.entries: set[Path] = set()
        self._tokenizers: dict[str, PlannedTokenizer] = {}
        self._sources: dict[str, PlannedSource] = {}
        self._makers: dict[Path, Task] = {}

    def tokenizer(self, settings: Settings) -> PlannedTokenizer:
        if located := self.inputs.tokenizer(settings):
            return PlannedTokenizer(located.folder, self.inputs.identity(located))
        assert settings.tokenizer and settings.tokenizer.train
        data, names = settings.data, settings.data.training_sources()
        key = fingerprint(
            settings.tokenizer.train.identity(), [self._documents(settings, n) for n in names], data.holdout
        )
        if key not in self._tokenizers:
            entry = self.inputs.store.entry("tokenizers", key, self._generation)
            sources = [(data.sources[name], self.inputs.files(name, data.sources[name])) for name in names]
            arguments = {
                "settings": settings.tokenizer.train,
                "sources": sources,
                "holdout": data.holdout,
                "stamps": {file.path: self.inputs.stamps[file.path] for _, files in sources for file in files},
                "entry": entry,
            }
            task = Task("train_tokenizer", key, "train the tokenizer", arguments, resources=settings.resources)
            self._tokenizers[key] = PlannedTokenizer(entry, key, [] if entry.exists() else [task])
            self.entries.add(entry)
        return self._tokenizers[key]

    def source(self, settings: Settings, name: str, tokenizer: PlannedTokenizer) -> PlannedSource:
        key = fingerprint(settings.data.sources[name].identity(), settings.data.piece_bytes, tokenizer.identity)
        if key not in self._sources:
            self._sources[key] = self._plan_source(settings, name, tokenizer)
        return self._sources[key]

    def _documents(self, settings: Settings, name: str) -> str:
        source = settings.data.sources[name]
        return fingerprint(source.reading(), [file.sha256 for file in self.inputs.files(name, source)])

    def _plan_source(self, settings: Settings, name: str, tokenizer: PlannedTokenizer) -> PlannedSource:
        source, identity = settings.data.sources[name], self._documents(settings, name)
        files = self.inputs.files(name, source)
        if prefixes := [file.path.removesuffix(".idx") for file in files if file.path.endswith(".idx")]:
            return PlannedSource(SourceTokens(megatron=prefixes), identity)

        reading, entries = fingerprint(source.reading(), tokenizer.identity), []
        needs: dict[Task, None] = {}
        task, filled = None, 0
        for piece in cut(source, files, settings.data.piece_bytes):
            entry = self.inputs.store.entry("tokens", fingerprint(reading, piece.identity()), self._generation)
            entries.append(entry)
            if entry.exists():
                continue
            if entry not in self._makers:
                if task is None or filled + piece.size > settings.data.piece_bytes:
                    arguments = {"source": source, "tokenizer": tokenizer.folder, "pieces": [], "stamps": {}}
                    label = f"tokenize {name}"
                    task, filled = (
                        Task("tokenize", entry.parent.name, label, arguments, tokenizer.needs, settings.resources),
                        0,
                    )
                task.arguments["pieces"].append((piece, entry))
                task.arguments["stamps"] |= {path: self.inputs.stamps[path] for path in piece.paths()}
                self._makers[entry] = task
                filled += piece.size
            needs[self._makers[entry]] = None
        self.entries.update(entries)
        tokens = SourceTokens(entries=list(map(str, entries)), supervised=source.supervised)
        return PlannedSource(tokens, identity, list(needs))
