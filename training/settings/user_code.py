"""Loads a class or function that the settings name as `my/file.py:name`."""

import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import AfterValidator

from training.errors import UserError
from training.fingerprint import fingerprint
from training.settings.user_files import UserFiles

# One process may load several versions of a user's files, as a notebook does that opens two runs.
_imported: dict[str, bytes] = {}
_main_modules: dict[str, ModuleType] = {}


def file_of(reference: str | None) -> str | None:
    """`my/net.py` for `my/net.py:Net`; None for anything that does not point into a Python file."""
    match = re.fullmatch(r"(.+\.py):\w+", reference or "")
    return match[1] if match else None


def load_definition(reference: str, key: str) -> Any:
    file, _, name = reference.rpartition(":")
    if not Path(file).is_file():
        raise UserError(f"{key}: there is no file {file}")
    files = UserFiles(file)
    _make_importable(files, key)
    if (version := _version(files)) not in _main_modules:
        try:
            _main_modules[version] = _run(files, f"samerun_user_{version}")
        except Exception as error:
            raise UserError(f"{key}: importing {file} failed: {type(error).__name__}: {error}") from error
    if not hasattr(_main_modules[version], name):
        raise UserError(f"{key}: {file} does not define {name}")
    return getattr(_main_modules[version], name)


def _version(files: UserFiles) -> str:
    return fingerprint([content.hex() for content in files.content.values()])


def _make_importable(files: UserFiles, key: str) -> None:
    if not files.modules:
        return
    wanted = {name: files.content[path] for name, path in files.modules.items()}
    packages, known = ({name.partition(".")[0] for name in names} for names in (wanted, _imported))
    for name, path in files.modules.items():
        loaded = getattr(sys.modules.get(name), "__file__", None)
        if name in packages - known and loaded and Path(loaded).read_bytes() != wanted[name]:
            raise UserError(f"{key}: {files.name_of(path)} has the name of an installed package. Rename it")
    if any(_imported.get(name, content) != content for name, content in wanted.items()):
        for name in [name for name in sys.modules if name.partition(".")[0] in known]:
            del sys.modules[name]
        _imported.clear()
        _main_modules.clear()
    _imported.update(wanted)
    folders = list(map(str, files.search_path))
    sys.path[:] = [*folders, *(folder for folder in sys.path if folder not in folders)]
    importlib.invalidate_caches()
    for name, path in files.modules.items():
        # A probe that imports the model's file must get the very classes that the model is made of.
        if module := _main_modules.get(_version(UserFiles(str(path)))):
            sys.modules.setdefault(name, module)
        for package in Path(*name.split(".")).parents[:-1]:  # it may have been imported from a copy with fewer files
            if module := sys.modules.get(".".join(package.parts)):
                place = path.parents[len(name.split(".")) - len(package.parts) - (path.name != "__init__.py")]
                module.__path__ = list(dict.fromkeys([str(place), *module.__path__]))


def _run(files: UserFiles, name: str) -> ModuleType:
    if files.main_is_in_package:
        return importlib.import_module(files.name_of(files.main).removesuffix(".py").replace("/", "."))
    spec = importlib.util.spec_from_file_location(name, files.main)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def built_in_or_own(*names: str, example: str) -> AfterValidator:
    """Checks a setting that takes one of these names, or else points into a file."""

    def check(name: str) -> str:
        if name not in names and not file_of(name):
            raise ValueError(f"must be {' or '.join([*names, 'your own FILE.py:NAME'])}, such as {example}")
        return name

    return AfterValidator(check)
