"""A user's Python file together with the local files that it imports, found without running any of them."""

import ast
import os
import symtable
import sys
from collections.abc import Iterator
from pathlib import Path

from training.errors import UserError
from training.fingerprint import source_digest

# In a copy of a user's files, this marks the folder that stands for the working folder.
IMPORT_ROOT = ".import-root"
NEVER_LOCAL = {*sys.stdlib_module_names, "analysis", "samerun", "training", "workflow"}


class UserFiles:
    """An import is looked for beside the file that the settings name, and then in the working folder."""

    def __init__(self, file: str) -> None:
        self.main = Path(os.path.abspath(file))  # noqa: PTH100 (`resolve` would follow a link away from its neighbours)
        if not self.main.is_file():
            raise UserError(f"{file}: there is no such file")
        marked = next((folder for folder in self.main.parents if (folder / IMPORT_ROOT).exists()), Path.cwd())
        self.root = marked if self.main.is_relative_to(marked) else self.main.parent
        self.search_path = list(dict.fromkeys([self.main.parent, self.root]))
        self.content: dict[Path, bytes] = {}
        self.digests: dict[Path, str] = {}
        self.modules: dict[str, Path] = {}
        """The imported files, by the names under which Python finds them."""
        self.main_is_in_package = False
        self._read(self.main)
        if self.main_is_in_package:
            self.modules |= _files_along(self.root, list(self.main.relative_to(self.root).with_suffix("").parts))

    def copies(self) -> dict[str, bytes]:
        """What a folder has to hold for the main file to be loaded from it, the main file first."""
        if len(self.content) == 1:
            return {self.main.name: self.content[self.main]}
        return {self.name_of(path): content for path, content in self.content.items()} | {IMPORT_ROOT: b""}

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def require(self, name: str, key: str) -> None:
        content = self.content[self.main]
        names = symtable.symtable(content, str(self.main), "exec").get_identifiers()  # type: ignore[arg-type]
        if name not in names and b"import *" not in content:
            raise UserError(f"{key}: {self.name_of(self.main)} does not define {name}")

    def _read(self, path: Path) -> None:
        if path in self.content:
            return
        self.content[path] = path.read_bytes()
        self.digests[path] = source_digest(self.content[path], self.name_of(path))
        for node in ast.walk(ast.parse(self.content[path])):
            for folders, parts in self._imports(node, path):
                found = next(filter(None, (dict(_files_along(folder, parts)) for folder in folders)), {})
                self.modules |= found
                for file in found.values():
                    self._read(file)

    def _imports(self, node: ast.AST, path: Path) -> Iterator[tuple[list[Path], list[str]]]:
        """Where to look for each module that a statement may import, and the parts of its name."""
        if isinstance(node, ast.Import):
            names = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = node.module.split(".") if node.module else []
            names = [[*package, alias.name] for alias in node.names]
        else:
            return
        if level := getattr(node, "level", 0):
            self.main_is_in_package |= path == self.main
            above = path.relative_to(self.root).parts[:-level]
            yield from (([self.root], [*above, *parts]) for parts in names)
        else:
            yield from ((self.search_path, parts) for parts in names if parts[0] not in NEVER_LOCAL)


def _files_along(folder: Path, parts: list[str]) -> Iterator[tuple[str, Path]]:
    """Importing `a.b.c` runs the files of `a`, `a.b` and `a.b.c`, where there are any."""
    for depth in range(1, len(parts) + 1):
        place = folder.joinpath(*parts[:depth])
        if file := next((each for each in (place / "__init__.py", place.with_suffix(".py")) if each.is_file()), None):
            yield ".".join(parts[:depth]), file
