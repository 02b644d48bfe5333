"""Where tokenizers and tokens are stored, and the actions that make the missing ones."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from training.fingerprint import fingerprint
from training.plan.actions import Action, Undecided
from training.plan.inputs import Inputs
from training.settings.data import Source
from training.settings.resolved import SourceTokens
from training.settings.run import Settings
from training.store.files import read_checked_json
from training.store.hashes import Stamp
from training.tokenizing.pieces import CHAT_VERSION, READING_VERSION, SUMMARY, Piece, cut, whole


@dataclass(frozen=True)
class PlannedTokenizer:
    folder: Path
    identity: Any
    needs: list[Action] = field(default_factory=list)
    stamps: dict[str, Stamp] = field(default_factory=dict)
    """Of a user's folder."""


@dataclass(frozen=True)
class PlannedSource:
    tokens: SourceTokens
    identity: str
    """A fingerprint of the documents, whatever their path and however they are cut into pieces."""
    needs: list[Action] = field(default_factory=list)
    faulty_entries: list[Path] = field(default_factory=list)
    """Those in which a release got tokens or masks wrong, and that others have replaced."""


class TokenPlanner:
    """Runs that read the same files with the same tokenizer share the entries and the actions."""

    def __init__(self, inputs: Inputs, code: str, present_code: str) -> None:
        """The two differ for runs that are kept after an edit of the tokenizing code."""
        self.inputs, self._code, self._present_code = inputs, code, present_code
        self._identities: dict[str, str] = {}
        self.entries: set[Path] = set()
        self._tokenizers: dict[str, PlannedTokenizer] = {}
        self._sources: dict[str, PlannedSource] = {}
        self._makers: dict[Path, Action] = {}

    def tokenizer(self, settings: Settings) -> PlannedTokenizer:
        if located := self.inputs.tokenizer(settings):
            return PlannedTokenizer(
                located.folder, self.inputs.identity(located), stamps=self.inputs.stamps_of(located)
            )
        assert settings.tokenizer and settings.tokenizer.train
        data, names = settings.data, settings.data.training_sources()
        key = fingerprint(
            settings.tokenizer.train.identity(), [self._documents(settings, n) for n in names], data.holdout
        )
        if key not in self._tokenizers:
            entry = self._entry("tokenizers", key)
            sources = [(data.sources[name], self.inputs.files(name, data.sources[name])) for name in names]
            arguments = {
                "settings": settings.tokenizer.train,
                "sources": sources,
                "holdout": data.holdout,
                "stamps": {file.path: self.inputs.stamps[file.path] for _, files in sources for file in files},
                "entry": entry,
            }
            action = Action("train_tokenizer", key, "train the tokenizer", arguments, resources=settings.resources)
            action.input_bytes = sum(file.size for _, files in sources for file in files)
            self._tokenizers[key] = PlannedTokenizer(entry, key, [] if self.inputs.store.holds(entry) else [action])
            self.entries.add(entry)
        return self._tokenizers[key]

    def source(self, settings: Settings, name: str, tokenizer: PlannedTokenizer) -> PlannedSource:
        key = fingerprint(
            settings.data.sources[name].model_dump_json(),
            settings.data.piece_bytes,
            tokenizer.identity,
            settings.on_code_change == "keep",
        )
        if key not in self._sources:
            self._sources[key] = self._plan_source(settings, name, tokenizer)
        return self._sources[key]

    def _documents(self, settings: Settings, name: str) -> str:
        source = settings.data.sources[name]
        if (key := source.model_dump_json()) not in self._identities:
            files = self.inputs.files(name, source)
            content = fingerprint(source.reading(), [file.sha256 for file in files])
            self._identities[key] = self.inputs.readings.identity(
                content,
                [whole(source, file).format for file in files],
                lambda: self.inputs.had_other_formats(source, files),
            )
        return self._identities[key]

    def _entry(self, kind: str, key: str) -> Path:
        """What the present code makes never goes under the name of other code."""
        entry = self.inputs.store.entry(kind, key, self._code)
        if self._code == self._present_code or self.inputs.store.holds(entry):
            return entry
        return entry.with_name(fingerprint(self._code, self._present_code)[:10])

    def _plan_source(self, settings: Settings, name: str, tokenizer: PlannedTokenizer) -> PlannedSource:
        source, identity = settings.data.sources[name], self._documents(settings, name)
        files = self.inputs.files(name, source)
        if source.format == "megatron":
            prefixes = [file.path.removesuffix(".idx") for file in files if file.path.endswith(".idx")]
            return PlannedSource(SourceTokens(megatron=prefixes), identity)

        reading = fingerprint(source.reading(), tokenizer.identity)
        needs: dict[Action, None] = {}
        action: Action | None = None
        pieces = cut(source, files, settings.data.piece_bytes)
        named = [self._entry("tokens", fingerprint(reading, piece.identity())) for piece in pieces]
        entries, corrected = named, []
        for version in [CHAT_VERSION] * bool(source.messages) + [READING_VERSION] * _may_be_misread(source, pieces):
            reviewed = self._reviewed(settings, name, tokenizer, list(zip(pieces, entries, strict=True)), version)
            corrected += [version] * (reviewed != entries)
            entries = reviewed
        for piece, entry in zip(pieces, entries, strict=True):
            if self.inputs.store.holds(entry):
                continue
            if entry not in self._makers:
                if action is None or action.input_bytes + piece.size > settings.data.piece_bytes:
                    loaded, loading = self._loaded(tokenizer)
                    arguments = {
                        "source": source,
                        "tokenizer": tokenizer.folder,
                        "loaded": loaded,
                        "pieces": [],
                        "stamps": {},
                        "tokenizer_stamps": tokenizer.stamps,
                    }
                    action = Action(
                        "tokenize", entry.parent.name, f"tokenize {name}", arguments, loading, settings.resources
                    )
                action.arguments["pieces"].append((piece, entry))
                action.arguments["stamps"] |= {path: self.inputs.stamps[path] for path in piece.paths()}
                self._makers[entry] = action
                action.input_bytes += piece.size
                action.wants_cores |= piece.wants_workers
            needs[self._makers[entry]] = None
        self.entries.update(entries)
        tokens = SourceTokens(
            entries=list(map(str, entries)),
            supervised=source.supervised
            or (source.format == "tokens" and not all(each.is_read_in_place for each in pieces)),
            in_place={
                str(entry): each.paths()[0]
                for each, entry in zip(pieces, entries, strict=True)
                if each.is_read_in_place
            },
        )
        faulty = [old for old, new in zip(named, entries, strict=True) if old != new]
        return PlannedSource(tokens, fingerprint(identity, *corrected) if faulty else identity, list(needs), faulty)

    def _loaded(self, tokenizer: PlannedTokenizer) -> tuple[Path, list[Action]]:
        """The folder with its pipeline, and what has to run first."""
        if tokenizer.folder in self.entries:  # trained here, and stored with its pipeline
            return tokenizer.folder, tokenizer.needs
        entry = self._entry("tokenizers", fingerprint("pipeline", tokenizer.identity))
        if entry not in self._makers:
            arguments = {"tokenizer": tokenizer.folder, "entry": entry, "stamps": tokenizer.stamps}
            self._makers[entry] = Action(
                "load_tokenizer", entry.parent.name, "load the tokenizer", arguments, tokenizer.needs
            )
        self.entries.add(entry)
        return entry, [] if self.inputs.store.holds(entry) else [self._makers[entry]]

    def _reviewed(
        self, settings: Settings, name: str, tokenizer: PlannedTokenizer, pieces: list[tuple[Piece, Path]], version: int
    ) -> list[Path]:
        """What a release may have read wrongly is read once more, and replaced only if it has."""
        entries, reviews, store = [], [], self.inputs.store
        for piece, entry in pieces:
            review = entry.parents[1] / fingerprint(entry.parent.name, version) / entry.name
            is_released = _is_suspect(read_checked_json(entry / SUMMARY), version)
            self.entries.update((entry, review) if is_released or review.exists() else ())
            if settings.on_code_change == "keep" and store.holds(entry):
                entries.append(entry)
            elif store.holds(review):
                entries.append(review if (review / SUMMARY).exists() else entry)
            elif is_released and not self.inputs.only_looks:
                arguments = {"source": settings.data.sources[name], "tokenizer": tokenizer.folder, "piece": piece}
                arguments |= {
                    "stamps": {path: self.inputs.stamps[path] for path in piece.paths()} | tokenizer.stamps,
                    "old": entry,
                    "new": review,
                }
                label = f"compare the stored tokens of {name} with today's reading"
                action = Action("review", review.parent.name, label, arguments, tokenizer.needs, settings.resources)
                action.input_bytes = piece.size
                reviews.append(action)
            else:
                entries.append(entry)
        if reviews:
            raise Undecided(reviews)
        return entries


def _may_be_misread(source: Source, pieces: list[Piece]) -> bool:
    return source.supervised or any(extent.format == "text" for piece in pieces for extent in piece.extents)


def _is_suspect(summary: dict[str, Any] | None, version: int) -> bool:
    """Whether a piece was read before this version, and has something that is now read otherwise."""
    if not summary or version == CHAT_VERSION:
        return bool(summary) and "chat_version" not in (summary or {})
    return "reading_version" not in summary and any(
        map(summary.get, ("unread_system_fields", "dropped_thoughts", "markers"))
    )
