"""The snapshot of the source that jobs run from."""

import hashlib
import json
from pathlib import Path

from training.fingerprint import fingerprint
from training.plan.numerics import VERSION_1_FILE, Code, code_name, file_digests, identify
from training.settings.user_code import file_of
from training.settings.user_files import UserFiles
from training.store.entries import committing, is_whole
from training.store.files import read_checked_json, write_checked_json
from training.store.store import Store

ROOT: Path = Path(__file__).resolve().parents[2]
# The workflow, profiles and environments: beside the packages in a checkout, inside `training` in a wheel.
# The Snakefiles that `samerun init` has written import this name from here.
ASSETS = ROOT / "training" / "bundled" if (ROOT / "training" / "bundled").is_dir() else ROOT


def read_source() -> dict[str, bytes]:
    paths = [*ROOT.glob("training/**/*.py"), *ROOT.glob("training/**/*.json"), *ROOT.glob("analysis/**/*.*")]
    names = (path.relative_to(ROOT).as_posix() for path in paths if path.suffix != ".pyc")
    return {name: (ROOT / name).read_bytes() for name in sorted(names) if "/bundled/" not in name}


class Snapshot:
    """The packages and the user's own files as they are now, read once so that a later edit cannot slip in."""

    def __init__(self, store: Store, user_files: set[str]) -> None:
        self._content = read_source()
        self.user_files = {file: UserFiles(file) for file in user_files}
        self._user_names = {}
        for file, found in self.user_files.items():
            main, *imported = found.digests.values()
            folder, copies = f"user/{fingerprint(main, imported) if imported else main}", found.copies()
            self._content |= {f"{folder}/{name}": content for name, content in copies.items()}
            self._user_names[file] = f"{folder}/{next(iter(copies))}"
        self._hashes = {name: hashlib.sha256(content).hexdigest() for name, content in self._content.items()}
        self.folder = store.root / "code" / fingerprint(self._hashes)
        # Parsing the source takes half a second, so the snapshot keeps the outcome.
        self.files: dict[str, str] = read_checked_json(self.folder / "digests.json") or file_digests(self._content)
        self.codes: dict[str, Code] = identify(self._content, self.files)
        self.names = {result: code_name(code) for result, code in self.codes.items()}
        self.first_evaluation_code = code_name(json.loads(self._content[VERSION_1_FILE])["evaluation"])

    def digest_of(self, *packages: str) -> str:
        """For what is cheap to make again, so that any edit may count."""
        return fingerprint({name: digest for name, digest in self._hashes.items() if name.startswith(packages)})

    def user_code(self, files: list[str]) -> tuple[Code, Code]:
        """The digests of the files that the settings name, and of those that they import."""
        found = {file: self.user_files[file] for file in files}
        imported = {
            each.name_of(path): each.digests[path] for each in found.values() for path in list(each.digests)[1:]
        }
        return {file: each.digests[each.main] for file, each in found.items()}, imported

    def reference(self, setting: str) -> str:
        """A setting such as `my/net.py:Net`, pointing into the snapshot. Any other stays as it is."""
        file = file_of(setting)
        return setting.replace(file, str(self.folder / self._user_names[file]), 1) if file else setting

    def write(self) -> None:
        if is_whole(self.folder):
            return
        with committing(self.folder) as draft:
            for name, content in self._content.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_bytes(content)
            write_checked_json(draft / "digests.json", self.files)
