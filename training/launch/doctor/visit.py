"""The doctor's job: it starts the ranks, signals them, and tries to requeue itself."""

import signal
import subprocess
import sys
import time
from pathlib import Path

from training.errors import UserError, notify
from training.launch.slurm import containers, own_job, sbatch, training_job
from training.launch.slurm.partitions import require_possible
from training.launch.slurm.queue import QUEUE, cancel
from training.launch.slurm.through_submitit import Script
from training.settings.resources import Resources
from training.store.attempts import Job
from training.store.files import names_in, write_json, write_text

MINUTES = 10


def short_version(resources: Resources) -> Resources:
    """Two nodes show all that more would."""
    time_limit = str(min(MINUTES, resources.minutes or MINUTES))
    return resources.model_copy(
        update={"nodes": min(resources.nodes, 2), "min_nodes": None, "time": time_limit, "signal_seconds": 5}
    )


def visit(resources: Resources, store: Path, folder: Path, code: Path) -> Path:
    """Returns the folder, which then has what the job has found."""
    job, container = Job(folder), containers.with_folders(resources.container, [store], [])
    inside = resources.model_copy(update={"container": container})
    write_text(job.folder / "resources.json", inside.model_dump_json(exclude={"setup"}))
    call = ("training.launch.doctor.visit:examine", str(folder), str(code))
    script = Script(training_job.preamble(resources, code), sys.executable, call)
    request = training_job.request(resources, [resources.nodes]) | {"output": sbatch.log_pattern(job.folder)}
    require_possible(request, "resources")
    try:
        job_id = sbatch.submit(job, {"run": "doctor"}, request, script)
        notify(f"submitted job {job_id} for {resources.nodes} node(s) and at most {resources.minutes} minutes")
        _wait(job)
    except sbatch.TryLater as obstacle:
        raise UserError(str(obstacle)) from None
    finally:
        cancel(job.submission)
    return job.folder


def _wait(job: Job) -> None:
    QUEUE.backs_off, said = True, None
    while "batch.json" not in names_in(job.folder):
        standing = QUEUE.standing(job, job.submission)
        if standing.state in ("ended", "cancelled"):
            return
        if standing.is_hopeless:
            raise UserError(f"resources: the job can never start: {standing.detail}")
        if standing.detail not in (None, said):
            notify(said := str(standing.detail))
        time.sleep(1)


def examine(folder_name: str, code: str) -> None:
    folder = Path(folder_name)
    signal.signal(signal.SIGUSR2, lambda *_: None)  # submitit would requeue
    resources = Resources.model_validate_json((folder / "resources.json").read_bytes())
    python = own_job.srun_python(resources, resources.container, resources.nodes, Path(code))
    srun = subprocess.Popen([*python, "-m", "training.launch.doctor.rank", str(folder)])
    while srun.poll() is None and sum(name.startswith("listening") for name in names_in(folder)) < resources.ranks:
        time.sleep(0.5)
    own_job.warn_ranks()
    srun.wait()
    request = training_job.request(resources, [resources.nodes]) | {"clusters": None}
    may_submit = isinstance(sbatch.dry_run(request, own_job.submitters_environment()), float)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    write_json(folder / "batch.json", {"may_submit": may_submit, "requeue_refusal": own_job.try_out_requeue()})
