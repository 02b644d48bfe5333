"""report.html: one file that works offline. Tables are rendered here, charts by the scripts in page/."""

import os
import re
import time
import uuid
from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
import pandas as pd
import yaml
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from analysis import study, summary, text
from analysis.candidates import Candidate
from analysis.charts import make_charts
from analysis.conclusion import conclude
from analysis.halving import standings_of
from analysis.ladder import make_ladder
from analysis.page_data import events, page_data
from analysis.paired import Difference, paired_differences, read_items
from analysis.results import Experiment, Run, flatten, read_experiment
from analysis.rollbacks import rollbacks_of
from analysis.samples import answers_by_run, samples_by_prompt
from analysis.tables import data_rows, figure_columns, score_columns

PAGE = Path(__file__).with_name("page")
# Joined into one script, in which each may use those before it.
SCRIPTS = ("data", "view", "frame", "download", "keyboard", "curves", "results", "timeline", "norms", "tables", "main")
PAIRED_SETTINGS, SHOWN_ROWS = 5, 24


def write_report(results: Path, experiment: Experiment | None = None) -> None:
    """By default of the experiment in that folder."""
    page = render(experiment or read_experiment(results), results)
    draft = results / f".report-{uuid.uuid4().hex}"
    try:
        draft.write_text(page, encoding="utf-8", errors="replace")
        draft.replace(results / "report.html")
    finally:
        draft.unlink(missing_ok=True)


def render(experiment: Experiment, results: Path) -> str:
    runs = experiment.runs
    ladder = make_ladder(runs)
    charts = make_charts(experiment, ladder)
    figures = {run.name: summary.figures(run) for run in runs}
    allocations = summary.distinct_allocations(runs)
    conclusion = conclude(experiment, ladder.fit if ladder else None) if len(runs) > 1 else None
    places = {
        run.name: place for place, each in enumerate(conclusion.ranked if conclusion else []) for run in each.runs
    }
    return _template().render(
        experiment=experiment,
        runs=runs,
        # Of a large study only the first rows show at once, so there the best come first.
        rows=sorted(runs, key=lambda run: places.get(run.name, len(runs))) if len(runs) > SHOWN_ROWS else runs,
        shown_rows=SHOWN_ROWS,
        best={name for name, place in places.items() if not place and len(set(places.values())) > 1},
        made=time.time(),
        states=Counter(run.fate for run in runs),
        conclusion=conclusion,
        halving=standings_of(runs),
        paired=_against_the_best(conclusion.ranked) if conclusion else {},
        notices=study.notices(runs),
        settings=study.differing_settings(experiment),
        figures=figures,
        columns=figure_columns(runs, figures),
        scores=score_columns(runs),
        samples=samples_by_prompt(runs),
        answers=answers_by_run(runs),
        device_seconds=summary.device_seconds(allocations),
        goodput=summary.goodput(allocations),
        interrupted=len(summary.interruptions(allocations)),
        seeds=_seed_table(runs, figures),
        by_bytes=summary.are_compared_by_bytes(runs),
        ladder=ladder,
        colours=study.colours(runs),
        files={run.name: _links(run, results) for run in runs},
        charts=charts,
        data=page_data(experiment, charts),
        assets={
            "plotly": get_plotlyjs(),
            "js": "\n".join((PAGE / f"{name}.js").read_text("utf-8") for name in SCRIPTS),
            "css": (PAGE / "report.css").read_text("utf-8"),
        },
    )


def _against_the_best(ranked: list[Candidate]) -> dict[str, list[Difference]]:
    """By the label of each of the next best settings."""
    shown = ranked[: PAIRED_SETTINGS + 1]
    by_bytes = summary.are_compared_by_bytes([each.runs[0] for each in shown])
    tables = {each.label: [read_items(run.folder) for run in each.runs] for each in shown}
    found = {
        each.label: paired_differences(tables[shown[0].label], tables[each.label], by_bytes=by_bytes)
        for each in shown[1:]
    }
    return {label: differences for label, differences in found.items() if differences}


def _links(run: Run, results: Path) -> dict[str, str]:
    """The address of each of the run's tables, as seen from the report."""
    paths = [*sorted(run.folder.glob("*.csv")), run.folder / "manifest.json"]
    return {path.name: quote(os.path.relpath(path.resolve(), results.resolve())) for path in paths}


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(PAGE), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    for_numbers = (text.decimal, text.whole, text.percent, text.compact, text.scientific, text.counted)
    for_units = (text.size, text.duration, text.moment)
    for_settings = (text.setting_text, text.short_setting, name_parts, flatten, with_code)
    for_runs = (study.hardware, events, summary.sizes, latest_evaluations, rollbacks_of, data_rows)
    environment.filters |= {each.__name__: each for each in (*for_numbers, *for_units, *for_settings, *for_runs)}
    environment.filters["yaml"] = lambda value: yaml.safe_dump(value, sort_keys=False, allow_unicode=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.get_template("report.html")


def name_parts(name: str) -> list[str]:
    """Where a narrow column may break a name such as `model.settings.width` or `lr=0.1,seed=2`."""
    return re.split(r"(?<=[,/])|(?<=[a-z][._])", name)


def with_code(message: str) -> Markup:
    """What stands between backticks is set as code."""
    parts = re.split(r"`([^`]+)`", message)
    return Markup().join(Markup("<code>{}</code>").format(part) if n % 2 else part for n, part in enumerate(parts))


def _seed_table(runs: list[Run], figures: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    rows = []
    for label, group in study.seed_groups(runs).items():
        table = pd.DataFrame([figures[run.name] for run in group if run.fate == "finished"], dtype=float)
        if len(table):
            counts = {"finished": len(table), "of": len(group)}
            rows.append({"label": label, **counts, "mean": table.mean(), "sd": table.std()})
    return rows


def latest_evaluations(run: Run) -> list[dict[str, Any]]:
    """Per split and source, each metric and its standard error at the last step evaluated."""
    latest = []
    for (split, source), rows in run.evaluations.groupby(["split", "source"], sort=False):
        rows = rows[rows.step == rows.step.max()]
        values = dict(zip(rows.metric, rows.value, strict=True))
        names = [name for name in values if not name.endswith("_stderr")]
        metrics = {name: (values[name], values.get(f"{name}_stderr")) for name in names}
        latest.append({"split": split, "source": source, "step": int(rows.step.max()), "metrics": metrics})
    return latest
