"""The job that trains a run: what it asks for, and its batch script."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from training.errors import UserError
from training.launch.shell import import_from
from training.launch.slurm import gpu_model, sbatch
from training.launch.slurm.sbatch import Request
from training.run.sizes import sizes_of
from training.run.spec import RunSpec
from training.settings.resources import Resources
from training.store.files import write_text

SHELL_VARIABLE = "SAMERUN_BATCH_SHELL"
# A successor does not get these options, so they stay out of the script that it shares.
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
    logs = {"output": sbatch.log_pattern(script_of(spec).parent), "open-mode": "append"}
    return logs | request(spec.settings.resources, sizes_of(spec))


def script_of(spec: RunSpec) -> Path:
    return spec.job.folder / "slurm" / "job.sh"


def submit(spec: RunSpec, run_file: Path, submission: dict[str, Any], activation: str | None) -> str:
    """`activation` is a line that enters the job's Python environment, if that is not this process's."""
    python = "python" if activation else sys.executable
    setup = [*filter(None, [activation]), *preamble(spec.settings.resources, spec.code)]
    command = shlex.join([python, "-P", "-m", "training.launch.slurm.allocation", str(run_file)])
    write_text(script_of(spec), _script(spec, setup, command))
    asked = gpu_model.asking_for(gpu_model.begun_on(spec), full_request(spec))
    return sbatch.submit(spec.job, submission, asked, script_of(spec))


def preamble(resources: Resources, code: Path) -> list[str]:
    return [
        *resources.setup,
        import_from(code),
        f"export {SHELL_VARIABLE}=$$",
        "trap : TERM USR2  # outlive a signal, so that the ranks can save",
    ]


def _script(spec: RunSpec, setup: list[str], command: str) -> str:
    """submitit's own call of sbatch would lose a job that is accepted without an answer, so it only writes this."""
    import submitit

    if not shutil.which("srun"):
        raise UserError("there is no srun here; use `--profile local`, or log in to the cluster")
    options = {
        key.replace("-", "_"): value
        for key, value in full_request(spec).items()
        if value is not None and key not in FOR_THE_FIRST_JOB
    }
    executor = submitit.SlurmExecutor(script_of(spec).parent)
    executor.update_parameters(
        additional_parameters=options, setup=setup, use_srun=False, stderr_to_stdout=True, wckey=None
    )
    return executor._make_submission_file_text(command, "")
