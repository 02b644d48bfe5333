"""Where the verdicts of curation are stored, and the actions that make the missing ones.

Each step's survey of a piece is an entry of its own, so runs that differ in one step share the others.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from training.data.reading.pieces import Piece
from training.fingerprint import fingerprint
from training.plan.actions import Action
from training.plan.code import Snapshot
from training.plan.inputs import Inputs
from training.settings.run import Settings
from training.settings.user_code import file_of


class CuratedPiece(NamedTuple):
    verdicts: dict[str, Any]
    """The fields of `Verdicts`."""
    key: str
    needs: list[Action]


class CurationPlanner:
    def __init__(self, inputs: Inputs, snapshot: Snapshot, entries: set[Path]) -> None:
        """It adds the entries in use to `entries`."""
        self._inputs, self._snapshot, self._entries = inputs, snapshot, entries
        self._makers: dict[Path, Action] = {}
        self._unfilled: dict[str, Action] = {}
        self._searches: dict[str, tuple[list[Path], dict[str, int]]] = {}

    def identity(self, settings: Settings, name: str) -> str | None:
        """Of all that decides which of a source's documents stay, however they are cut into pieces."""
        data, steps = settings.data, {"filter": self._filter_identity(settings, name)}
        if name in data.training_sources():
            if data.dedup:
                corpus = [
                    (self._inputs.documents_identity(data, each), self._filter_identity(settings, each))
                    for each in data.training_sources()
                    if each <= name
                ]
                steps["dedup"] = [data.dedup.identity(), corpus]
            steps["decontaminate"] = data.decontaminate and self._index_identity(settings)
        steps = {step: value for step, value in steps.items() if value}
        return fingerprint(steps, self._holdout(settings, name)) if steps else None

    def pieces(self, settings: Settings, name: str) -> Iterator[CuratedPiece]:
        data, identity = settings.data, self.identity(settings, name)
        is_trained_on = name in data.training_sources()
        for number, piece in enumerate(self._inputs.pieces(data, name)):
            verdicts: dict[str, Any] = {"filtered": self._filtered(settings, name, piece)}
            if is_trained_on and data.decontaminate:
                index = self._index(settings)
                verdicts["overlapping"] = self._survey(settings, name, piece, index.parent.name, index=index)
            inputs = [entry for entry in verdicts.values() if entry]
            key = fingerprint([entry.parent.name for entry in inputs])
            if is_trained_on and data.dedup:
                parts, first_pieces = self._duplicates(settings)
                verdicts |= {"signatures": self._signatures(settings, name, piece), "duplicates": parts}
                verdicts["number"], key = first_pieces[name] + number, fingerprint(identity, number, data.piece_bytes)
                inputs += [verdicts["signatures"], *parts]
            yield CuratedPiece(verdicts, key, self._makers_of(inputs))

    def _holdout(self, settings: Settings, name: str) -> float:
        return settings.data.holdout if name in settings.data.training_sources() else 0

    def _entry(self, *identity: Any) -> Path:
        entry = self._inputs.store.entry("curation", fingerprint(*identity), self._snapshot.names["tokens"])
        self._entries.add(entry)
        return entry

    def _is_unplanned(self, entry: Path) -> bool:
        return entry not in self._makers and not self._inputs.store.holds(entry)

    def _makers_of(self, entries: list[Path | None]) -> list[Action]:
        return list(dict.fromkeys(self._makers[entry] for entry in entries if entry in self._makers))

    def _filter_identity(self, settings: Settings, name: str) -> Any:
        source = settings.data.sources[name]
        written = source.model_dump(mode="json", include={"filter"})["filter"]
        return written and [written, self._snapshot.user_code(source.filter_files())]

    def _filtered(self, settings: Settings, name: str, piece: Piece) -> Path | None:
        identity = self._filter_identity(settings, name)
        return self._survey(settings, name, piece, identity) if identity else None

    def _signatures(self, settings: Settings, name: str, piece: Piece) -> Path:
        assert settings.data.dedup
        return self._survey(settings, name, piece, settings.data.dedup.identity(), dedup=settings.data.dedup)

    def _survey(self, settings: Settings, name: str, piece: Piece, identity: Any, **kind: Any) -> Path:
        """Small pieces share a job."""
        source, holdout = settings.data.sources[name], self._holdout(settings, name)
        entry = self._entry(source.reading(), piece.identity(), holdout, identity)
        if not self._is_unplanned(entry):
            return entry
        action = self._unfilled.get(job := fingerprint(source.reading(), holdout, identity))
        if action is None or action.input_bytes + piece.size > settings.data.piece_bytes:
            step = "dedup" if "dedup" in kind else "decontaminate" if kind else "filter"
            arguments = {"source": source, "holdout": holdout, "functions": self._functions(settings, name)}
            action = self._unfilled[job] = Action(
                "survey",
                f"{name:.50}-{entry.parent.name}",
                f"survey {name} for {step}",
                arguments | {"surveys": [], "stamps": {}},
                self._makers_of([kind.get("index")]),
                settings.resources,
            )
        action.arguments["surveys"].append({"piece": piece, "entry": entry, **kind})
        action.arguments["stamps"] |= {path: self._inputs.stamps[path] for path in piece.paths()}
        action.entries.append(entry)
        action.input_bytes += piece.size
        self._makers[entry] = action
        return entry

    def _functions(self, settings: Settings, name: str) -> dict[str, str]:
        own = [each for each in settings.data.sources[name].filter if isinstance(each, str) and file_of(each)]
        for file, _, function in (each.rpartition(":") for each in own):
            self._snapshot.user_files[file].require(function, f"data.sources.{name}.filter")
        return {each: self._snapshot.reference(each) for each in own}

    def _index_identity(self, settings: Settings) -> Any:
        data, tasks = settings.data, settings.evaluation.tasks
        assert data.decontaminate
        evaluated = {name: self._inputs.documents_identity(data, name) for name in (*data.validation, *data.test)}
        task_files = self._inputs.identity(self._inputs.task_files(settings))
        return [data.decontaminate.identity(), evaluated, tasks and sorted(tasks.names), task_files]

    def _index(self, settings: Settings) -> Path:
        data = settings.data
        assert data.decontaminate
        if self._is_unplanned(entry := self._entry(self._index_identity(settings))):
            files = {
                name: self._inputs.files(name, data.sources[name]) for name in sorted({*data.validation, *data.test})
            }
            stamps = {file.path: self._inputs.stamps[file.path] for own in files.values() for file in own}
            arguments = {
                "sources": {name: (data.sources[name], own) for name, own in files.items()},
                "tasks": settings.evaluation.tasks,
                "ngram": data.decontaminate.ngram,
                "stamps": stamps | self._inputs.stamps_of(self._inputs.task_files(settings)),
                "entry": entry,
            }
            label = "index what is evaluated on"
            action = Action("index_evaluated", entry.parent.name, label, arguments, resources=settings.resources)
            action.entries = [entry]
            action.input_bytes = sum(size for size, *_ in stamps.values())
            self._makers[entry] = action
        return entry

    def _duplicates(self, settings: Settings) -> tuple[list[Path], dict[str, int]]:
        """The entries with the duplicates of all training sources, and the number of each source's first piece."""
        data, names = settings.data, settings.data.training_sources()
        if (key := fingerprint(self.identity(settings, names[-1]), names, data.piece_bytes)) in self._searches:
            return self._searches[key]
        pieces: list[dict[str, Any]] = []
        first_pieces, size = {}, 0
        for name in names:
            first_pieces[name] = len(pieces)
            for piece in self._inputs.pieces(data, name):
                signatures, filtered = self._signatures(settings, name, piece), self._filtered(settings, name, piece)
                pieces.append({"signatures": signatures, "filtered": filtered})
                size += piece.size
        parts = [self._entry(key, part) for part in range(size // data.piece_bytes + 1)]
        needs = self._makers_of([entry for piece in pieces for entry in piece.values()])
        for part, entry in enumerate(parts):
            if self._is_unplanned(entry):
                arguments = {"pieces": pieces, "dedup": data.dedup, "part": part, "parts": len(parts), "entry": entry}
                label = f"find duplicates, part {part + 1} of {len(parts)}"
                action = Action("deduplicate", entry.parent.name, label, arguments, needs, settings.resources)
                action.entries, action.input_bytes, self._makers[entry] = [entry], size // len(parts), action
        self._searches[key] = parts, first_pieces
        return self._searches[key]
