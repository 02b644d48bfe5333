"""The work behind each rule. A stage is the function `run` of its module, called with a frozen task's arguments."""

import importlib
import json
from pathlib import Path

from pydantic import validate_call

from training.store.files import write_text


def run_stage(stage: str, arguments: Path, receipt: Path) -> None:
    function = importlib.import_module(f"training.stages.{stage}").run
    validate_call(function)(**json.loads(arguments.read_bytes()))
    write_text(receipt, "")
