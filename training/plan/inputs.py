"""What an experiment reads from outside the store: found, fetched and identified by content."""

import re
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from training.data.reading.files import DataFile, detect, source_files
from training.data.reading.pieces import Piece, cut, whole
from training.errors import UserError
from training.fingerprint import fingerprint
from training.plan.actions import Action, Undecided
from training.settings.data import Data, Source
from training.settings.experiment import Experiment
from training.settings.run import Settings
from training.store.downloads import can_be_trusted
from training.store.files import read_checked_json
from training.store.hashes import Hashes, Stamp, require_unchanged, stamp
from training.store.migrations.source_formats import Readings
from training.store.store import Store

TOKENIZER_FILES = ["config.json", "*token*.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "chat_template.*"]
MODEL_FILES = ["config.json", "generation_config.json", "model*.safetensors*"]
OLD_MODEL_FILES = ["pytorch_model*.bin*"]
HASHED_IN_PLACE_BYTES = 1 << 30  # more would burden a login node


@dataclass(frozen=True)
class Located:
    """A model or tokenizer on disk."""

    folder: Path
    files: list[Path]
    """The files to hash. None for a download, which its commit identifies."""
    origin: dict[str, str] | None = None
    """For a download: its name and its commit on the Hub."""


class Inputs:
    """Raises Undecided while something is still to be fetched or hashed."""

    def __init__(self, experiment: Experiment, store: Store) -> None:
        self.store, self._readings = store, Readings(store.root)
        self.downloads: set[Path] = set()
        self._fetches: dict[str, Action] = {}
        self._listed: dict[str, list[Path]] = {}
        self._described: dict[str, list[DataFile]] = {}
        self._identities: dict[str, str] = {}
        paths: set[Path] = set()
        for settings in experiment.runs.values():
            for name in settings.data.used_sources():
                paths.update(self._source_paths(name, settings.data.sources[name]))
            for located in filter(None, (*self.read_in_place(settings), self.task_files(settings))):
                paths.update(located.files)
        if self._fetches:
            raise Undecided(list(self._fetches.values()))
        self.stamps: dict[str, Stamp] = {str(path): stamp(path) for path in paths}
        self._hashes = hashes = Hashes(store)
        unknown = sorted(path for path, stamped in self.stamps.items() if not hashes.get(path, stamped))
        if (size := sum(self.stamps[path][0] for path in unknown)) > HASHED_IN_PLACE_BYTES:
            key = fingerprint([(path, self.stamps[path]) for path in unknown])
            label = f"hash {len(unknown)} new or touched input file(s)"
            arguments = {"store": store.root, "paths": unknown}
            resources = next(iter(experiment.runs.values())).resources
            raise Undecided([Action("hash", key, label, arguments, resources=resources, input_bytes=size)])
        hashes.update(unknown, save=False)
        require_unchanged({path: self.stamps[path] for path in unknown})
        self.digests = {path: hashes.get(path, stamped) or "" for path, stamped in self.stamps.items()}

    def save(self) -> None:
        """Planning alone writes nothing."""
        self._hashes.save()
        self._readings.write()

    def documents_identity(self, data: Data, name: str) -> str:
        """Whatever their path, and however they are cut into pieces."""
        source = data.sources[name]
        if (key := source.model_dump_json()) not in self._identities:
            files = self.files(name, source)
            content = fingerprint(source.reading(), [file.sha256 for file in files])
            formats = [whole(source, file).format for file in files]
            had_other_formats = partial(self._had_other_formats, source, files)
            self._identities[key] = self._readings.identity(content, formats, had_other_formats)
        return self._identities[key]

    def pieces(self, data: Data, name: str) -> list[Piece]:
        return cut(data.sources[name], self.files(name, data.sources[name]), data.piece_bytes)

    def files(self, name: str, source: Source) -> list[DataFile]:
        key = source.model_dump_json()
        if key not in self._described:
            self._described[key] = [
                DataFile(path=path, size=self.stamps[path][0], sha256=self.digests[path])
                for path in map(str, self._source_paths(name, source))
            ]
        return self._described[key]

    def is_one_split(self, name: str, source: Source) -> bool:
        if source.format in ("python", "megatron"):
            return False
        return self._source_paths(name, source) != self._source_paths(name, source.model_copy(update={"split": "all"}))

    def _had_other_formats(self, source: Source, files: list[DataFile]) -> bool:
        """Whether the store has seen one of these contents under a name that means another format."""
        now = {(file.sha256, detect(file.path)[0]) for file in files}
        seen = self._hashes.names_of({file.sha256 for file in files})
        return source.format == "auto" and any((digest, detect(path)[0]) not in now for digest, path in seen)

    def identity(self, located: Located | None) -> Any:
        if located is None or located.origin:
            return located and located.origin
        return {path.relative_to(located.folder).as_posix(): self.digests[str(path)] for path in located.files}

    def stamps_of(self, *found: Located | None) -> dict[str, Stamp]:
        return {str(path): self.stamps[str(path)] for located in filter(None, found) for path in located.files}

    def model(self, settings: Settings) -> Located | None:
        name, revision = settings.model.pretrained, settings.model.revision
        return self._locate("model.pretrained", name, revision, MODEL_FILES, OLD_MODEL_FILES) if name else None

    def teacher(self, settings: Settings) -> Located | None:
        """With its tokenizer, which the check compares with the run's."""
        name, revision = settings.objective.teacher, settings.objective.teacher_revision
        patterns = [*MODEL_FILES, "tokenizer.json", "vocab.json"]
        return self._locate("objective.teacher", name, revision, patterns, OLD_MODEL_FILES) if name else None

    def read_in_place(self, settings: Settings) -> list[Located]:
        return list(filter(None, (self.model(settings), self.tokenizer(settings), self.teacher(settings))))

    def tokenizer(self, settings: Settings) -> Located | None:
        """None for one that is to be trained."""
        given = settings.tokenizer
        if given and given.train:
            return None
        if given and given.pretrained:
            return self._locate("tokenizer.pretrained", given.pretrained, given.revision, TOKENIZER_FILES, [])
        if not settings.model.pretrained:
            raise UserError("tokenizer: give `pretrained` or `train`")
        return self._locate("model.pretrained", settings.model.pretrained, settings.model.revision, TOKENIZER_FILES, [])

    def task_files(self, settings: Settings) -> Located | None:
        tasks = settings.evaluation.tasks
        if not (tasks and tasks.include_path):
            return None
        folder = Path(tasks.include_path).expanduser().absolute()
        if not folder.is_dir():
            raise UserError(f"evaluation.tasks.include_path: there is no folder {tasks.include_path}")
        files = [path for path in sorted(folder.rglob("[!.]*")) if path.is_file() and path.suffix != ".pyc"]
        return Located(folder, files)

    def dataset(self, name: str, source: Source) -> Located | None:
        if source.dataset is None:
            return None
        return self._download(
            f"data.sources.{name}.dataset", "dataset", source.dataset, source.revision, source.patterns(), []
        )

    def _source_paths(self, name: str, source: Source) -> list[Path]:
        key = source.model_dump_json()
        if key not in self._listed:
            dataset = self.dataset(name, source)
            if dataset and not dataset.origin:
                return []
            self._listed[key] = source_files(name, source, dataset.folder if dataset else Path.cwd())
        return self._listed[key]

    def _locate(
        self, setting: str, name: str, revision: str | None, patterns: list[str], fallback: list[str]
    ) -> Located:
        if not (folder := local_folder(setting, name)):
            return self._download(setting, "model", name, revision, patterns, fallback)
        files = [path for path in sorted(folder.iterdir()) if any(fnmatch(path.name, p) for p in patterns + fallback)]
        if not {path.name for path in files} - {"config.json", "generation_config.json"}:
            raise UserError(f"{setting}: {name} holds none of {', '.join(patterns[1:])}")
        return Located(folder, files)

    def _download(
        self, setting: str, kind: str, name: str, revision: str | None, patterns: list[str], fallback: list[str]
    ) -> Located:
        commit_file = self.store.commit_file(fingerprint(kind, name, revision))
        folder = self.store.entry("downloads", commit_file.stem, fingerprint(patterns)[:10])
        self.downloads.add(folder)
        if self.store.holds(folder) and can_be_trusted(folder, patterns) and (origin := read_checked_json(commit_file)):
            return Located(folder, [], origin)
        request = {"setting": setting, "kind": kind, "name": name, "revision": revision}
        arguments = request | {"patterns": patterns, "fallback": fallback, "commit_file": commit_file, "folder": folder}
        key = fingerprint(commit_file.stem, patterns)
        self._fetches[key] = Action("fetch", key, f"download {name}", arguments, entries=[folder])
        return Located(folder, [])


def local_folder(setting: str, name: str) -> Path | None:
    """None for a name on the Hub."""
    if (folder := Path(name).expanduser().absolute()).is_dir():
        return folder
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise UserError(f"{setting}: there is no folder {name}")
    return None
