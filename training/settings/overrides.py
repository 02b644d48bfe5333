"""The overrides of `--config`, as a document."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from training.errors import UserError
from training.settings.document import Document, parse_value
from training.settings.merging import Key, holds_entries, merges

COMMAND_LINE = "--config"


class Written(NamedTuple):
    value: Any
    place: str
    replaces: Key
    """What it takes the place of: its own key, or the whole section that a dotted key names."""


def parse_overrides(words: Sequence[str]) -> dict[str, Any]:
    """From `KEY=VALUE` words. As with Snakemake, a section may be named twice."""
    overrides: dict[str, Any] = {}
    for word in words:
        key, sign, text = word.partition("=")
        if not sign:
            raise UserError(f"{COMMAND_LINE}: expected KEY=VALUE, not {word}")
        overrides = _joined(overrides, {key: parse_value(text)})
    return overrides


def _joined(earlier: Any, later: Any) -> Any:
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    return earlier | {key: _joined(earlier.get(key), value) for key, value in later.items()}


def command_line(overrides: Mapping[str, Any], files: Document) -> Document:
    """Refuses the overrides that would leave the files' settings as they are, whatever the runs do."""
    document = Document(_parsed(overrides), {(): COMMAND_LINE})
    if "extends" in document.values:
        raise UserError(f"{COMMAND_LINE}: extends: belongs in a file; or name several files after --configfile")
    for key, (value, _, replaces) in written_values(document).items():
        where, is_dotted = f"{COMMAND_LINE}: {'.'.join(key)}", ".".join(replaces) in document.values and key[1:]
        if value == {} and not is_dotted and merges(key, files.get(key)):
            raise UserError(f"{where}: {{}} has no effect, since it is merged with what is there; null removes that")
        entries = files.get(key[:-1])
        if value is None and key[:-1] == ("runs",) and isinstance(entries, str):
            raise UserError(f"{where}: the runs are the rows of {entries}; remove the row there")
        if value is None and holds_entries(key[:-1]) and not (isinstance(entries, dict) and key[-1] in entries):
            known = f"; there are {', '.join(entries)}" if entries and isinstance(entries, dict) else ""
            raise UserError(f"{where}: the settings file has no such entry to remove{known}")
    return document


def _parsed(value: Any) -> Any:
    """Snakemake hands nested --config values over as strings."""
    if isinstance(value, Mapping):
        return {str(key): _parsed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_parsed(item) for item in value]
    if isinstance(value, str) and value and not isinstance(scalar := parse_value(value), dict | list | str):
        return scalar
    return value


def written_values(document: Document) -> dict[Key, Written]:
    """Each single value in it by its whole key, whether that was written dotted or nested."""
    found: dict[Key, Written] = {}

    def visit(key: Key, as_written: Key, value: Any, replaces: Key) -> None:
        if merges(key, value) and value:
            for name, inner in value.items():
                visit((*key, name), (*as_written, name), inner, replaces)
        else:
            found[key] = Written(value, document.place(as_written), replaces or key)

    # Dotted keys are applied last, but the nested value is the one that can be lost, and so the one to look after.
    for name in sorted(document.values, key=lambda name: "." not in name):
        key = tuple(name.split("."))
        visit(key, (name,), document.values[name], key if "." in name else ())
    return found
