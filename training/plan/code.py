"""Which source belongs to which stage, and the snapshot of it that jobs run from."""

import hashlib
from functools import cache
from pathlib import Path

from training.errors import UserError
from training.store.files import committing
from training.store.fingerprint import fingerprint, source_digest
from training.store.store import Store

ROOT = Path(__file__).resolve().parents[2]
# The workflow, profiles and environments: beside the packages in a checkout, inside `training` in a wheel.
ASSETS = ROOT / "training" / "bundled" if (ROOT / "training" / "bundled").is_dir() else ROOT

# The source that can change a stage's result. Launching, logging and saving cannot, so editing them reruns nothing.
STAGE_SOURCE = {
    "tokenize": ("training/data/tokenizing/*.py",),
    "check": ("training/data/check.py", "training/stages/check.py"),
    "train": (
        "training/data/loading/*.py",
        "training/engine/*.py",
        "training/model/*.py",
        "training/optim/*.py",
        "training/schedule.py",
        "training/trainer/loop.py",
        "training/trainer/feed.py",
    ),
    "evaluate": (
        "training/data/evaluation.py",
        "training/evaluation.py",
        "training/model/saved.py",
        "training/services/tasks.py",
        "training/stages/evaluate.py",
    ),
    "export": ("training/model/saved.py", "training/stages/export.py"),
    "publish": ("training/results/*.py",),
    "analysis": ("analysis/**/*",),
}
_NOT_TRAINING = ("training/model/saved.py", "training/engine/flops.py")


def _files(*patterns: str) -> list[Path]:
    found = {path for pattern in patterns for path in ROOT.glob(pattern)}
    return sorted(path for path in found if path.is_file() and not {"__pycache__", "bundled"} & set(path.parts[-3:]))


@cache
def stage_digests(stage: str) -> dict[str, str]:
    digests = {
        path.relative_to(ROOT).as_posix(): source_digest(path) if path.suffix == ".py" else _bytes_digest(path)
        for path in _files(*STAGE_SOURCE[stage])
    }
    return {name: digest for name, digest in digests.items() if stage != "train" or name not in _NOT_TRAINING}


def generation(stage: str) -> str:
    return fingerprint(stage_digests(stage))[:10]


def _bytes_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


class Snapshot:
    """The packages and the user's own files as they are now, read once so that a later edit cannot slip in."""

    def __init__(self, store: Store, user_files: set[str]) -> None:
        sources = {path.relative_to(ROOT).as_posix(): path for path in _files("training/**/*.py", "analysis/**/*")}
        self._content = {name: path.read_bytes() for name, path in sources.items()}
        self._user_names, self.user_digests = {}, {}
        for file in user_files:
            if not Path(file).is_file():
                raise UserError(f"{file}: there is no such file")
            self.user_digests[file] = source_digest(Path(file))
            self._user_names[file] = f"user/{self.user_digests[file]}/{Path(file).name}"
            self._content[self._user_names[file]] = Path(file).read_bytes()
        for stage in STAGE_SOURCE:
            stage_digests(stage)
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in self._content.items()}
        self.folder = store.root / "code" / fingerprint(digests)

    def reference(self, setting: str, file: str | None) -> str:
        """A setting such as `my/net.py:Net`, pointing into the snapshot."""
        return setting.replace(file, str(self.folder / self._user_names[file]), 1) if file else setting

    def write(self) -> None:
        if self.folder.exists():
            return
        with committing(self.folder) as draft:
            for name, content in self._content.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_bytes(content)
