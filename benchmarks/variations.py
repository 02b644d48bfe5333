"""Variations of the default experiment, in the current folder."""

from typing import Any

from training.launch.devices import settle_devices
from training.plan.code import ASSETS
from training.plan.plan import Planner
from training.settings.experiment import load_experiment


def planner_for(overrides: dict[str, Any]) -> Planner:
    return Planner(settle_devices(load_experiment([ASSETS / "config.yaml"], overrides), "local"))
