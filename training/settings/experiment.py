"""From files and overrides to the validated settings of each run."""

import csv
import io
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from training.errors import UserError
from training.settings.base import NAME_PATTERN, NAME_RULE
from training.settings.document import Document, parse_value, read_document, read_text
from training.settings.effects import Effects
from training.settings.formulas import with_formulas_worked_out
from training.settings.mup import fill_in_base_heads
from training.settings.overrides import command_line
from training.settings.run import Settings
from training.settings.sweep import Axis, run_name, take_sweep
from training.settings.validation import validate

DEFAULT_FILE = Path("config.yaml")
SITE_DEFAULTS = Path("profiles/slurm/site.yaml")
RESULTS = Path("results")
MAX_RUNS = 1000
_SHARED_BY_ALL_RUNS = ("name", "store")


@dataclass(frozen=True)
class Experiment:
    name: str
    store: Path
    runs: dict[str, Settings]  # a run comes after the one that it goes on from
    swept: list[str]

    @property
    def results(self) -> Path:
        return RESULTS / self.name

    def with_each_run(self, changes: Callable[[Settings], dict[str, Any]]) -> "Experiment":
        return replace(self, runs={name: run.model_copy(update=changes(run)) for name, run in self.runs.items()})


def site_defaults(profile: str) -> Path | None:
    return SITE_DEFAULTS if profile == "slurm" and SITE_DEFAULTS.exists() else None


def load_experiment(
    files: Sequence[Path] = (), overrides: Mapping[str, Any] | None = None, site: Path | None = None
) -> Experiment:
    """Later wins: the site's defaults, the files (or config.yaml), the overrides, a run's own values, the sweep's."""
    document = read_document(site) if site else Document()
    files = files or [DEFAULT_FILE]
    for file in files:
        document.merge(read_document(file))
    typed = command_line(overrides or {}, document)
    effects = Effects(document, files[-1], typed)
    document.override(typed)
    listed, all_axes = _take_runs(document), take_sweep(document)
    axes_of: dict[str, list[Axis]] = {}
    for base in _parents_first(listed):
        parent = _parent(listed[base])
        axes_of[base] = axes_of[parent] if parent else [axis for axis in all_axes if axis.applies_to(listed[base])]
    if sum(math.prod(len(axis.choices) for axis in axes) for axes in axes_of.values()) > MAX_RUNS:
        raise UserError(f"{document.place(('sweep',))}: more than {MAX_RUNS} runs")

    runs: dict[str, Settings] = {}
    documents: dict[str, Document] = {}
    for base, axes in axes_of.items():
        parent = _parent(listed[base])
        # A run with `from` trains the same model, so it starts from its parent's settings where they describe that.
        documents[base] = document.copy()
        if parent:
            _inherit(documents[base], documents[parent], listed[base].values["from"].get("load", "all"))
        documents[base].override(listed[base])
        for point in itertools.product(*(axis.choices for axis in axes)):
            run = documents[base].copy()
            for axis, choice in zip(axes, point, strict=True):
                run.override(choice.overrides, whole=not axis.has_groups)
            if parent:
                run.values["from"]["run"] = run_name(parent, axes, point)
            name = run_name(base, axes, point)
            if len(name.encode()) > 200:
                raise UserError(f"{listed[base].place(())}: the run's name {name} is longer than 200 bytes")
            if name in runs:
                raise UserError(f"{document.place(('sweep',))}: sweep: two runs would both be called {name}")
            worked_out = with_formulas_worked_out(run)
            fill_in_base_heads(run, worked_out)
            runs[name] = validate(worked_out)
            effects.see([listed[base], *(choice.overrides for choice in point)], run, runs[name])
            for key in _SHARED_BY_ALL_RUNS:
                if worked_out.values.get(key) != document.values.get(key):
                    raise UserError(f"{run.place((key,))}: {key}: is shared by all runs of a file")
    effects.report()
    first, swept = next(iter(runs.values())), dict.fromkeys(key for axis in all_axes for key in axis.leading_keys)
    return Experiment(first.name, Path(first.store).expanduser().absolute(), runs, list(swept))


def _inherit(child: Document, parent: Document, load: str) -> None:
    if load == "all":
        child.merge(Document({key: value for key, value in parent.values.items() if key != "from"}, parent.places))
        return
    for key in ("model", "tokenizer"):
        if key in parent.values:
            child.assign(key, parent.values[key], parent.place((key,)))


def _take_runs(document: Document) -> dict[str, Document]:
    where = document.place(("runs",))
    if document.values.get("from") is not None:
        raise UserError(f"{document.place(('from',))}: from: belongs in one of `runs`")
    if document.values.get("runs") == {} and any(key[:-1] == ("runs",) for key in document.places):
        raise UserError(f"{where}: runs: no run is left. `runs: null` gives one run without overrides")
    runs = document.values.pop("runs", None) or {"main": {}}
    if isinstance(runs, str):
        listed = _read_table(Path(runs))
    elif isinstance(runs, dict) and all(isinstance(values, dict | None) for values in runs.values()):
        places = document.take_places("runs")
        listed = {name: Document(values or {}, {(): where} | places[name]) for name, values in runs.items()}
    else:
        raise UserError(f"{where}: runs: should map each run's name to its overrides, or name a CSV file")
    for name, run in listed.items():
        if not re.fullmatch(NAME_PATTERN, name):
            raise UserError(f"{run.place(())}: {name!r}: {NAME_RULE}")
    return listed


def _read_table(path: Path) -> dict[str, Document]:
    """A column `run` with names and a column per dotted key. An empty cell overrides nothing."""
    reader = csv.reader(io.StringIO(read_text(path)))
    rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    header = [cell.lower() if cell.lower() == "run" else cell for cell in rows[0][1]] if rows else []
    if "run" not in header or len(rows) < 2:
        raise UserError(f"{path}: expected a comma-separated header with a column `run`, and a row per run")
    if twice := [key for key in header if key and header.count(key) > 1]:
        raise UserError(f"{path}:{rows[0][0]}: duplicate column {twice[0]}")
    listed: dict[str, Document] = {}
    for line, row in rows[1:]:
        cells = {key: cell for key, cell in itertools.zip_longest(header, row) if cell}
        name = cells.pop("run", "")
        if not all(cells):
            raise UserError(f"{path}:{line}: a value has no column name; quote values that contain commas")
        if name in listed:
            raise UserError(f"{path}:{line}: duplicate run {name}")
        run = listed[name] = Document({}, {(): f"{path}:{line}"})
        for key, cell in cells.items():
            if key.startswith("from."):
                run.assign(key, parse_value(cell), run.place(()))
            else:
                run.values[key] = parse_value(cell)
    return listed


def _parent(run: Document) -> str | None:
    origin = run.values.get("from")
    if origin is not None and not (isinstance(origin, dict) and "run" in origin):
        raise UserError(f"{run.place(('from',))}: from: should be like {{run: NAME, step: 100, load: all}}")
    return str(origin["run"]) if origin else None


def _parents_first(listed: dict[str, Document]) -> list[str]:
    parents = {name: _parent(run) for name, run in listed.items()}
    for name, parent in parents.items():
        if parent is not None and parent not in listed:
            where = listed[name].place(("from",))
            raise UserError(f"{where}: from.run: there is no run {parent}; there are {', '.join(listed)}")
    graph = {name: [parent] if parent else [] for name, parent in parents.items()}
    try:
        return list(TopologicalSorter(graph).static_order())
    except CycleError as error:
        circle = error.args[1]
        raise UserError(f"{listed[circle[0]].place(('from',))}: from: a circle: {' -> '.join(circle)}") from None
