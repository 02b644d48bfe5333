"""Gives the Snakefile its `plan`.

Under Snakemake's Slurm executor each job parses the Snakefile again, long after settings and code may have been
edited. So only the main process plans, and such a job imports nothing that could have changed.
"""

import os
import sys
from pathlib import Path
from typing import Any

_PLANS: dict[int, Any] = {}  # as a module, the Snakefile is read once for each `use rule`


class InsideAJob:
    """The job has been given all that it needs, so its rule has no inputs to look for."""

    typed_run_folders = ()

    def inputs(self, *_: Any, **__: Any) -> list[str]:
        return []

    goals = figure_inputs = run_inputs = inputs

    def environment(self, wildcards: Any) -> str | None:
        return os.getenv("SAMERUN_CONDA")

    def cores(self, stage: str) -> int:
        return int(os.getenv("SLURM_CPUS_PER_TASK", "1"))

    def slurm_resources(self, stage: str) -> dict[str, Any]:
        """With `mpi`, Snakemake does not start the job once more through an srun that has lost SLURM_CONF."""
        return {"mpi": "none"}


def connect(workflow: Any, config: dict[str, Any], rules: Any, checkpoints: Any) -> Any:
    if not workflow.is_main_process:
        return InsideAJob()
    root = Path(__file__).resolve().parents[1]
    if (root / "training").is_dir():  # a checkout runs its own code, whatever is installed
        sys.path.insert(0, str(root))
    from call import Call
    from rule_functions import RuleFunctions

    if id(workflow) not in _PLANS:
        _PLANS[id(workflow)] = RuleFunctions(Call(workflow, config, rules, checkpoints, root / "envs"))
    return _PLANS[id(workflow)]
