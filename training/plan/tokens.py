"""Where tokenizers and tokens are stored, and the actions that make the missing ones."""

from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from training.data.reading.pieces import Piece
from training.fingerprint import fingerprint
from training.plan.actions import Action
from training.plan.code import Snapshot
from training.plan.curation import CurationPlanner
from training.plan.inputs import Inputs
from training.settings.data import Source
from training.settings.resolved import SourceTokens
from training.settings.run import Settings
from training.store.hashes import Stamp
from training.store.migrations.misread_tokens import CONVERSATIONS, FIELDS_AND_MARKERS, entry_to_use, replacement_of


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
    selection: str | None = None
    """Of a training source that is curated or cut short: a fingerprint of which documents are trained on."""
    has_conversations: bool = False


class TokenPlanner:
    """Runs that read the same files with the same tokenizer share the entries and the actions."""

    def __init__(self, inputs: Inputs, code: str, snapshot: Snapshot) -> None:
        """`code` is not the snapshot's for runs that are kept after an edit of the tokenizing code."""
        self.inputs, self._code, self._present_code = inputs, code, snapshot.names["tokens"]
        self.entries: set[Path] = set()
        self._tokenizers: dict[str, PlannedTokenizer] = {}
        self._sources: dict[str, PlannedSource] = {}
        self._makers: dict[Path, Action] = {}
        self._curation = CurationPlanner(inputs, snapshot, self.entries)

    def tokenizer(self, settings: Settings) -> PlannedTokenizer:
        if located := self.inputs.tokenizer(settings):
            return PlannedTokenizer(
                located.folder, self.inputs.identity(located), stamps=self.inputs.stamps_of(located)
            )
        assert settings.tokenizer and settings.tokenizer.train
        data, names = settings.data, settings.data.training_sources()
        documents = [self.inputs.documents_identity(data, name) for name in names]
        key = fingerprint(settings.tokenizer.train.identity(), documents, data.holdout)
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
            action.entries = [entry]
            action.input_bytes = sum(file.size for _, files in sources for file in files)
            self._tokenizers[key] = PlannedTokenizer(entry, key, [] if self.inputs.store.holds(entry) else [action])
            self.entries.add(entry)
        return self._tokenizers[key]

    def source(self, settings: Settings, name: str, tokenizer: PlannedTokenizer) -> PlannedSource:
        source, curation = settings.data.sources[name], self._curation.identity(settings, name)
        key = fingerprint(
            source.model_dump_json(),
            curation,
            settings.data.piece_bytes,
            tokenizer.identity,
            settings.on_code_change == "keep",
        )
        if key not in self._sources:
            planned = self._plan_source(settings, name, tokenizer, is_curated=bool(curation))
            if curation and name not in settings.data.training_sources():
                planned = replace(planned, identity=fingerprint(planned.identity, curation))
            elif curation or source.max_tokens:
                tokens = planned.tokens.model_copy(update={"max_tokens": source.max_tokens})
                planned = replace(planned, tokens=tokens, selection=fingerprint(curation, source.max_tokens))
            self._sources[key] = planned
        return self._sources[key]

    def _entry(self, kind: str, key: str) -> Path:
        """What the present code makes never goes under the name of other code."""
        entry = self.inputs.store.entry(kind, key, self._code)
        if self._code == self._present_code or self.inputs.store.holds(entry):
            return entry
        return entry.with_name(fingerprint(self._code, self._present_code)[:10])

    def _plan_source(
        self, settings: Settings, name: str, tokenizer: PlannedTokenizer, *, is_curated: bool
    ) -> PlannedSource:
        source, identity = settings.data.sources[name], self.inputs.documents_identity(settings.data, name)
        if source.format == "megatron":
            files = self.inputs.files(name, source)
            prefixes = [file.path.removesuffix(".idx") for file in files if file.path.endswith(".idx")]
            return PlannedSource(SourceTokens(megatron=prefixes), identity)

        reading = fingerprint(source.reading(), tokenizer.identity)
        needs: dict[Action, None] = {}
        action: Action | None = None
        pieces = self.inputs.pieces(settings.data, name)
        keys = [fingerprint(reading, piece.identity()) for piece in pieces]
        if curated := list(self._curation.pieces(settings, name)) if is_curated else []:
            keys = [fingerprint(key, each.key) for key, each in zip(keys, curated, strict=True)]
        named = [self._entry("tokens", key) for key in keys]
        entries, corrected = self._without_misread(settings, source, pieces, named)
        for piece, entry, curation in zip_longest(pieces, entries, curated):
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
                        "verdicts": {},
                    }
                    key = f"{name:.50}-{entry.parent.name}"
                    action = Action("tokenize", key, f"tokenize {name}", arguments, loading, settings.resources)
                action.arguments["pieces"].append((piece, entry))
                action.arguments["stamps"] |= {path: self.inputs.stamps[path] for path in piece.paths()}
                if curation:
                    action.arguments["verdicts"][str(entry)] = curation.verdicts
                    action.needs = list(dict.fromkeys(action.needs + curation.needs))
                action.entries.append(entry)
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
        identity = fingerprint(identity, *corrected) if corrected else identity
        return PlannedSource(tokens, identity, list(needs), has_conversations=_has_conversations(source, pieces))

    def _loaded(self, tokenizer: PlannedTokenizer) -> tuple[Path, list[Action]]:
        """The folder with its pipeline, and what has to run first."""
        if tokenizer.folder in self.entries:  # trained here, and stored with its pipeline
            return tokenizer.folder, tokenizer.needs
        entry = self._entry("tokenizers", fingerprint("pipeline", tokenizer.identity))
        if entry not in self._makers:
            arguments = {"tokenizer": tokenizer.folder, "entry": entry, "stamps": tokenizer.stamps}
            self._makers[entry] = Action(
                "load_tokenizer", entry.parent.name, "load the tokenizer", arguments, tokenizer.needs, entries=[entry]
            )
        self.entries.add(entry)
        return entry, [] if self.inputs.store.holds(entry) else [self._makers[entry]]

    def _without_misread(
        self, settings: Settings, source: Source, pieces: list[Piece], entries: list[Path]
    ) -> tuple[list[Path], list[int]]:
        """Also returns the versions of the reading that have replaced some."""
        has_text = any(extent.format == "text" for piece in pieces for extent in piece.extents)
        applies = {CONVERSATIONS: source.messages, FIELDS_AND_MARKERS: source.supervised or has_text}
        keeps, corrected = settings.on_code_change == "keep", list[int]()
        for version in filter(applies.get, applies):
            used = [old if keeps and self.inputs.store.holds(old) else entry_to_use(old, version) for old in entries]
            self.entries.update(entries, filter(Path.exists, (replacement_of(old, version) for old in entries)))
            entries, corrected = used, corrected + [version] * (used != entries)
        return entries, corrected


def _has_conversations(source: Source, pieces: list[Piece]) -> bool:
    if source.messages or source.chat_template:
        return True
    if not source.supervised:
        return False
    from training.data.reading.documents import begins_with_a_conversation  # late: other plans do without NumPy

    return begins_with_a_conversation((extent for piece in pieces for extent in piece.extents), source)
