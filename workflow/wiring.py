"""What the rules are wired to.

The Slurm job of a user's own rule parses the Snakefile again, long after settings and code may have been edited. So
only the main process plans, and such a job imports nothing that could have changed.
"""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

RECEIPT = "results/{{experiment}}/.receipts/{stage}/{{key,[0-9a-f-]+}}"


class Unplanned:
    """The answers inside a queued job, which has been given all that it needs."""

    def __init__(self) -> None:
        self.stages = json.loads(os.environ["SAMERUN_STAGES"])
        self.command = None
        self.folder_targets: dict[str, Any] = {}
        self.environment = os.environ.get("SAMERUN_CONDA")

    def next_decisions(self, wildcards: Any) -> list[str]:
        return []

    def goals(self, wildcards: Any) -> list[str]:
        return []

    def model_needs(self, wildcards: Any) -> list[str]:
        return []

    def model_action(self, wildcards: Any) -> str:
        return ""

    def needs(self, stage: str) -> Callable[[Any], list[str]]:
        return lambda wildcards: []

    def label(self, stage: str) -> Callable[[Any], str]:
        return lambda wildcards: stage


def connect(workflow: Any, checkpoints: Any) -> Any:
    if not workflow.is_main_process:
        return Unplanned()
    root = Path(__file__).resolve().parents[1]
    if (root / "training").is_dir():  # a checkout runs its own code, whatever is installed
        sys.path.insert(0, str(root))
    from session import Session

    return Session(workflow, checkpoints, root / "envs")
