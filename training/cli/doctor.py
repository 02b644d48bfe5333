"""`samerun doctor`."""

import sys
import tempfile
from argparse import Namespace
from pathlib import Path

import yaml

from training.cli.common import chosen_names, print_table, read_experiment
from training.launch.devices import settle_devices
from training.launch.doctor.findings import Findings
from training.launch.doctor.visit import short_version, visit
from training.plan.forecast.sketch import sketch_engine
from training.plan.plan import Planner
from training.settings.experiment import SITE_DEFAULTS, site_defaults
from training.trainer.preflight.model import describe_model


def main(arguments: Namespace) -> None:
    planner = Planner(settle_devices(read_experiment(arguments, site_defaults("slurm")), "slurm"), "slurm")
    settings = planner.experiment.runs[chosen_names(planner, [arguments.run] if arguments.run else [])[0]]
    with tempfile.TemporaryDirectory() as scratch:
        model = describe_model(sketch_engine(settings, planner.store, Path(scratch)))
    tried = short_version(settings.resources)
    planner.open_store()
    planner.snapshot.write()
    folder = visit(tried, planner.store.root, planner.folder, planner.snapshot.folder)
    findings = Findings(folder, settings.resources, tried, model["checkpoint_bytes"])
    rows = list(findings)
    print_table([list(row) for row in rows])
    if any(row.verdict == "FAILED" for row in rows):
        sys.exit(1)
    print(f"\nFor {SITE_DEFAULTS}:\n{yaml.safe_dump(findings.for_site_file(), sort_keys=False)}", end="")
