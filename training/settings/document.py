"""YAML files as plain values that remember the line on which each key stood."""

import copy
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from training.errors import UserError
from training.settings.merging import Key, NoOverrides, give_way, holds_entries, merge_values

MAX_BYTES = 1 << 20
MAX_VALUES = 200_000  # aliases can unfold a small file into a huge value


class PastLimit(UserError):
    """A file that is too large, or unfolds into too much."""


class _Loader(yaml.SafeLoader):
    """YAML 1.2's scalars: `2e-5` is a number; `4:00:00`, `no`, `010` and dates are not reinterpreted."""


_Loader.yaml_implicit_resolvers = {}
for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]{1,2})",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)


def parse_value(text: str) -> Any:
    """A value typed on a command line or into a table's cell; text that is no YAML stays text."""
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError:
        return text


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise PastLimit(f"{path}: larger than {MAX_BYTES >> 20} MB, so not a settings file")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path}: not UTF-8 text; save it as UTF-8") from None


@dataclass
class Document:
    values: dict[str, Any] = field(default_factory=dict)
    places: dict[Key, str] = field(default_factory=dict)

    def place(self, key: Key) -> str:
        """Where the key, or else the nearest section around it, was written."""
        return next(self.places[key[:n]] for n in range(len(key), -1, -1) if key[:n] in self.places)

    def get(self, key: Key, default: Any = None) -> Any:
        value: Any = self.values
        for part in key:
            if not isinstance(value, dict) or part not in value:
                return default
            value = value[part]
        return value

    def copy(self) -> "Document":
        return Document(copy.deepcopy(self.values), dict(self.places))

    def merge(self, other: "Document") -> None:
        """Lays `other` over this document, by the rules in `merging`."""
        merge_values(self.values, copy.deepcopy(other.values))
        self.places |= other.places

    def override(self, other: "Document", *, whole: bool = False) -> None:
        """Like `merge`, but a dotted key replaces the value that it names. With `whole`, every key does."""
        plain = {key: value for key, value in other.values.items() if not whole and "." not in key}
        for section, values in self.values.items():
            if isinstance(values, dict):
                nested = plain[section] if isinstance(plain.get(section), dict) else {}
                dotted = {key.removeprefix(f"{section}."): value for key, value in other.values.items() if "." in key}
                give_way(values, nested | dotted, (section,))
        self.merge(Document(plain, {key: other.place(key) for key in _keys(plain)}))
        for key, value in other.values.items():
            if key not in plain:
                self.assign(key, value, other.place((key,)))

    def assign(self, dotted: str, value: Any, place: str) -> None:
        *sections, last = key = tuple(dotted.split("."))
        values = self.values
        for depth, section in enumerate(sections, 1):
            if values.get(section) is None:
                values[section] = {}
                self.places[key[:depth]] = place
            values = values[section]
            if not isinstance(values, dict):
                raise UserError(f"{place}: {dotted}: {section} is a single value, not a section")
        if value is None and last in values and holds_entries(key[:-1]):
            del values[last]
        else:
            values[last] = copy.deepcopy(value)
        self.places = {old: where for old, where in self.places.items() if old[: len(key)] != key} | {key: place}

    def take_places(self, section: str) -> dict[str, dict[Key, str]]:
        """Removes the places within a section, and returns them by its keys, each as in a document of its own."""
        taken: dict[str, dict[Key, str]] = defaultdict(dict)
        for key in [key for key in self.places if len(key) > 1 and key[0] == section]:
            taken[key[1]][key[2:]] = self.places.pop(key)
        return taken


def _keys(values: dict[str, Any]) -> list[Key]:
    inner = [(key, *rest) for key, value in values.items() if isinstance(value, dict) for rest in _keys(value)]
    return [(key,) for key in values] + inner


def read_document(path: Path, extended_by: tuple[Path, ...] = ()) -> Document:
    """The file, merged into those that it `extends`."""
    document = _parse(path)
    parent = document.values.pop("extends", None)
    if parent is None:
        return document
    where = f"{document.place(('extends',))}: extends"
    if not isinstance(parent, str):
        raise UserError(f"{where}: must be the name of one file")
    found = next((file for file in (path.parent / parent, Path(parent)) if file.is_file()), None)
    if found is None:
        raise UserError(f"{where}: there is no file {parent}")
    children = (*extended_by, path.resolve())
    if found.resolve() in children:
        raise UserError(f"{where}: {parent} extends itself")
    merged = read_document(found, children)
    merged.merge(document)
    return merged


def _parse(path: Path) -> Document:
    places: dict[Key, str] = {(): str(path)}

    def value_of(node: yaml.Node, key: Key) -> Any:
        places.setdefault(key, f"{path}:{node.start_mark.line + 1}")
        if len(places) > MAX_VALUES or len(key) > 50:
            raise PastLimit(f"{path}: more than {MAX_VALUES:,} values, or nested too deeply; does an alias multiply?")
        if isinstance(node, yaml.SequenceNode):
            return [value_of(item, (*key, str(index))) for index, item in enumerate(node.value)]
        if not isinstance(node, yaml.MappingNode):
            return loader.construct_object(node)
        values: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for name_node, child in node.value:
            name, line = str(name_node.value), name_node.start_mark.line + 1
            if name in lines:
                raise UserError(f"{path}:{line}: {'.'.join((*key, name))}: duplicate key, first on line {lines[name]}")
            lines[name] = line
            places[*key, name] = f"{path}:{line}"
            is_bare_run = key == ("runs",) and child.value == "" and child.tag.endswith(":null")
            values[name] = NoOverrides() if is_bare_run else value_of(child, (*key, name))
        shared = values.pop("<<", [])
        for defaults in shared if isinstance(shared, list) else [shared]:
            if not isinstance(defaults, dict):
                raise UserError(f"{path}:{lines['<<']}: only sections can be merged with <<")
            values = defaults | values
        return values

    try:
        loader = _Loader(read_text(path))
        root = loader.get_single_node()
        values = root and value_of(root, ())
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}:{line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path}: not valid YAML: {str(error).splitlines()[0]}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path}: expected settings as `key: value` lines")
    return Document(values, places)
