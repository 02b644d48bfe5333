"""Two runs side by side, from their result files: what differs, and at which step they part."""

import csv
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from training.errors import UserError
from training.results.comparison import Difference, differences, training_settings
from training.settings.run import Settings
from training.store.checkpoints import DIGEST, METRICS, Row
from training.store.files import read_checked_json, read_json

# What a step computed, as opposed to how long it took.
_OUTCOME = ("loss", "grad_norm", "lr", "tokens_seen", DIGEST)


@dataclass(frozen=True)
class PublishedRun:
    folder: Path
    manifest: dict[str, Any]
    settings: dict[str, Any]
    """With the defaults of the settings that the manifest lacks."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            manifest = read_json(folder / "manifest.json")
            return cls(folder, manifest, Settings.model_validate(manifest["config"]).as_written())
        except (ValueError, KeyError, TypeError):
            raise UserError(
                f"{folder / 'manifest.json'} is damaged, or from a newer samerun; `samerun report` writes it again"
            ) from None

    def source(self) -> tuple[dict[str, str], dict[str, str]]:
        """The store's digests of the code that trained it: by package, and by file."""
        checkpoint = self.manifest.get("stored_as", {}).get("checkpoint")
        if not checkpoint:
            return {}, {}
        experiment_folder = self.folder.absolute().joinpath(*[".."] * 4)  # above results/NAME/runs/RUN
        index = read_checked_json(self.folder.parents[1] / "experiment.json") or {}
        store = index.get("store") or self.manifest["config"].get("store", "store")
        lineage = experiment_folder / Path(store).expanduser() / "runs" / Path(checkpoint).parents[1]
        return read_checked_json(lineage / "code.json") or {}, read_checked_json(lineage / "source.json") or {}

    def seeds(self) -> list[Path]:
        """The folders of its experiment's finished runs that differ from it in nothing but the seed."""
        runs = (self.read(file.parent) for file in sorted(self.folder.absolute().parent.glob("*/manifest.json")))
        alike = (run for run in runs if run.settings | {"seed": None} == self.settings | {"seed": None})
        return list({run.settings["seed"]: run.folder for run in alike if run.manifest["state"] == "finished"}.values())

    def steps(self) -> Iterator[tuple[int, Row]]:
        try:
            with (self.folder / METRICS).open(encoding="utf-8-sig", newline="") as file:
                yield from ((int(row["step"]), row) for row in csv.DictReader(file))
        except (OSError, ValueError, KeyError):
            raise UserError(f"{self.folder / METRICS} is lost or damaged; `samerun report` writes it again") from None


@dataclass(frozen=True)
class Parting:
    last_same: int | None
    """The last step at which both computed the same."""
    step: int | None
    """The first at which they did not."""
    figures: list[Difference]


def differing_inputs(a: PublishedRun, b: PublishedRun) -> dict[str, list[Difference]]:
    """By the kind of input. The list of a kind that is the same in both is empty."""
    settings = list(differences(a.settings, b.settings, skip=()))
    decisive = training_settings(a.settings)
    of_model = any(key.startswith(("model", "peft")) for key, _, _ in settings)

    def compare(part: Callable[[dict[str, Any]], Any]) -> list[Difference]:
        return list(differences(part(a.manifest), part(b.manifest), skip=()))

    return {
        "settings": [each for each in settings if each[0].partition(".")[0] in decisive],
        # The model's fingerprint also covers its settings, and so is news only where they agree.
        "data": [each for each in compare(_contents) if not (each[0] == "model" and of_model)],
        "code": compare(lambda manifest: manifest["fingerprints"]["code"]),
        "environment": compare(_environment),
        "other settings": [each for each in settings if each[0].partition(".")[0] not in decisive],
    }


def _contents(manifest: dict[str, Any]) -> dict[str, Any]:
    fingerprints = manifest["fingerprints"]
    sources = {f"source {name}": content for name, content in fingerprints["data"].items()}
    return sources | {key: content for key, content in fingerprints.items() if key not in ("run", "data", "code")}


def edited_files(a: PublishedRun, b: PublishedRun) -> list[str]:
    """Of samerun's own training code. Empty unless the stores of both runs are at hand."""
    (code, files), (other_code, other_files) = (run.source() for run in (a, b))
    if not (files and other_files):
        return []
    packages = tuple(f"{name}/" for name in code | other_code if code.get(name) != other_code.get(name))
    differing = [name for name in files | other_files if files.get(name) != other_files.get(name)]
    return sorted(name for name in differing if name.startswith(packages))


def differing_origins(a: PublishedRun, b: PublishedRun) -> list[Path]:
    """The folders of the runs that the two go on from, if those are not the same run."""
    folders = [run.folder.resolve().with_name(origin["run"]) for run in (a, b) if (origin := run.settings.get("from"))]
    found = [PublishedRun.read(folder).manifest for folder in folders if (folder / "manifest.json").is_file()]
    identities = {(each["fingerprints"]["run"], each["fingerprints"]["code"]["train"]) for each in found}
    return folders if len(identities) == 2 else []


def _environment(manifest: dict[str, Any]) -> dict[str, Any]:
    ranks = sorted({allocation["ranks"] for allocation in manifest["allocations"]})
    return {"ranks": ranks} | {key: manifest[key] for key in ("packages", "hardware", "backends", "git")}


def find_parting(a: PublishedRun, b: PublishedRun) -> Parting:
    last_same = None
    for step, one, other in _common_steps(a, b):
        both = [(name, one.get(name), other.get(name)) for name in _OUTCOME]
        if figures := [(name, mine, theirs) for name, mine, theirs in both if mine and theirs and mine != theirs]:
            return Parting(last_same, step, figures)
        last_same = step
    return Parting(last_same, None, [])


def _common_steps(a: PublishedRun, b: PublishedRun) -> Iterator[tuple[int, Row, Row]]:
    """Row by row, since a table may have millions. Either may lack steps whose rows were lost."""
    others = b.steps()
    other = next(others, None)
    for step, row in a.steps():
        while other and other[0] < step:
            other = next(others, None)
        if other is None:
            return
        if other[0] == step:
            yield step, row, other[1]
