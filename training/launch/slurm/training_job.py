"""The job that trains a run: what it asks for, and its batch script."""

import sys
from pathlib import Path
from typing import Any

from training.launch.shell import import_from
from training.launch.sizes import sizes_of
from training.launch.slurm import gpu_model, sbatch
from training.launch.slurm.exclusion import without_bad_nodes
from training.launch.slurm.sbatch import Request
from training.launch.slurm.through_submitit import Script
from training.settings.resources import Resources
from training.store.run.spec import RunSpec

SHELL_VARIABLE = "SAMERUN_BATCH_SHELL"
# A successor does not get these options.
FOR_THE_FIRST_JOB = ("begin", "hold", "clusters")


def request(resources: Resources, sizes: list[int]) -> Request:
    per_node, cpus = resources.ranks_per_node, resources.cpus_per_device
    shape: Request = {"nodes": sizes[0], "ntasks-per-node": per_node, "cpus-per-task": cpus}
    if resources.min_nodes:  # with a number of tasks, Slurm would give the fewest nodes of the range and not the most
        shape = {"nodes": f"{sizes[0]}-{sizes[-1]}", "mincpus": per_node, "cpus-per-task": cpus and cpus * per_node}
    return {
        **shape,
        "gres": f"gpu:{per_node}" if resources.device == "cuda" else None,
        "mem": resources.memory_mb,
        "time": resources.minutes,
        **{key: getattr(resources, key) for key in ("partition", "account", "qos", "constraint")},
        "signal": f"USR2@{resources.warning_seconds}",
        "requeue": True,
        **{key.replace("_", "-"): value for key, value in resources.sbatch.items()},
    }


def full_request(spec: RunSpec) -> Request:
    return {"output": sbatch.log_pattern(spec.job.folder / "slurm")} | request(spec.settings.resources, sizes_of(spec))


def script_of(spec: RunSpec, run_file: Path, activation: str | None) -> Script:
    """`activation` is a line that enters the job's Python environment, if that is not this process's."""
    lines = [*filter(None, [activation]), *preamble(spec.settings.resources, spec.code)]
    call = ("training.launch.slurm.allocation:run", str(run_file), activation)
    return Script(lines, "python" if activation else sys.executable, call)


def submit(spec: RunSpec, run_file: Path, submission: dict[str, Any], activation: str | None) -> str:
    asked = gpu_model.asking_for(gpu_model.begun_on(spec), full_request(spec))
    asked = without_bad_nodes(spec.trajectory.lineage, asked)
    return sbatch.submit(spec.job, submission, asked, script_of(spec, run_file, activation))


def preamble(resources: Resources, code: Path) -> list[str]:
    return [
        *resources.setup,
        import_from(code),
        f"export {SHELL_VARIABLE}=$$",
        "trap : TERM USR2  # outlive a signal, so that the ranks can save",
    ]
