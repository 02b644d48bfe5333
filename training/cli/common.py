"""What the commands share: the experiment and the runs that they are about, and how they print a table."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from training.errors import UserError
from training.launch.devices import settle_devices
from training.launch.terminal.table import aligned
from training.plan.plan import Planner
from training.settings.experiment import Experiment, load_experiment, site_defaults
from training.settings.overrides import parse_overrides
from training.store.run.spec import RunSpec

if TYPE_CHECKING:
    from analysis.results import Run


def read_experiment(arguments: Namespace, site: Path | None = None) -> Experiment:
    return load_experiment(arguments.configfile, parse_overrides(arguments.config), site)


def open_planner(arguments: Namespace, profile: str = "local") -> Planner:
    return Planner(settle_devices(read_experiment(arguments, site_defaults(profile)), profile, strict=False), profile)


def chosen_names(planner: Planner, names: list[str]) -> list[str]:
    if unknown := [name for name in names if name not in planner.experiment.runs]:
        raise UserError(f"there is no run {unknown[0]}; there are {', '.join(planner.experiment.runs)}")
    return names or list(planner.experiment.runs)


def chosen_specs(planner: Planner, names: list[str]) -> list[RunSpec]:
    chosen = set(chosen_names(planner, names))
    specs = [run.spec for run in planner.current_runs() if run.spec.name in chosen]
    if not specs:
        raise UserError("nothing has run with these settings yet; start with snakemake, or `samerun prepare`")
    return specs


def chosen_spec(planner: Planner, name: str | None) -> RunSpec:
    if not name and len(planner.experiment.runs) > 1:
        raise UserError(f"name the run; there are {'  '.join(planner.experiment.runs)}")
    return chosen_specs(planner, [name] if name else [])[0]


def print_table(rows: list[list[str]]) -> None:
    print(*aligned(rows), sep="\n")


def published_runs(results: Path) -> list["Run"]:
    from analysis.results import read_experiment  # late: it needs pandas

    if not (results / "experiment.json").exists():
        raise UserError(f"{results} has no results yet; run snakemake, or `samerun report` while it trains")
    return read_experiment(results).runs
