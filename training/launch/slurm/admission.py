"""Asks Slurm, before anything is queued, whether each kind of job could ever start."""

from training.launch.side_jobs import IDLE_BYTES, Needs
from training.launch.slurm import side_job, training_job
from training.launch.slurm.partitions import require_possible
from training.launch.slurm.sbatch import Request
from training.settings.run import Settings


def require_admission(runs: list[Settings]) -> None:
    """Once for each distinct request. What a side job needs is not known yet, so the least stands for it."""
    asked: dict[str, tuple[Request, str]] = {}
    for run in runs:
        resources = run.resources
        requests = {"resources": training_job.request(resources, run.busy_sizes() or [resources.nodes])}
        for kind, given in resources.jobs:
            least = Needs(kind, 1, IDLE_BYTES, gpus=int(kind == "evaluate" and resources.device == "cuda"))
            if kind != "evaluate" or (run.evaluates and not run.evaluation.inline):
                requests[f"resources.jobs.{kind}"] = side_job.request(resources, given, least)
        asked |= {repr(request): (request, setting) for setting, request in reversed(requests.items())}
    for request, setting in sorted(asked.values(), key=lambda pair: pair[1]):
        require_possible(request, setting)
