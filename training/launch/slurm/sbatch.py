"""Submits a job so that it is neither lost nor doubled, whatever sbatch answers."""

import os
import re
import shlex
import sys
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from subprocess import CompletedProcess
from typing import Any

from training.errors import UserError
from training.launch.slurm.commands import PATIENCE_SECONDS, call, complaint, for_a_job, site
from training.launch.slurm.queue import QUEUE, find_by_name
from training.launch.slurm.through_submitit import NO_SLURM, Script
from training.store.attempts import Job
from training.store.files import write_json

Request = dict[str, Any]
"""Options of sbatch by their long names. True stands for a flag, and None for the site's default."""
MORE_WORDS = ""  # the key of further options that are already spelled out
# Snakemake's resources, by the options that they stand for.
RESOURCE_NAMES = {
    "partition": "slurm_partition",
    "account": "slurm_account",
    "qos": "qos",
    "constraint": "constraint",
    "time": "runtime",
    "mem": "mem_mb",
    "gres": "gres",
    "clusters": "clusters",
}

_NOT_NOW = re.compile(
    r"MaxSubmit|GrpSubmit|temporarily unable|temporarily unavailable|Unable to contact", re.IGNORECASE
)
_PERHAPS = re.compile(r"timed out|Zero Bytes were|Communication|Connection (reset|refused)|Unexpected message")

# Those that are not named like their option.
_VARIABLES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE", "requeue": "NO_REQUEUE", "no-requeue": "REQUEUE"}
_ROOT = Path(__file__).parents[3]


class TryLater(Exception):
    """Slurm has not taken the job, or has not said so."""


def flags(request: Request) -> list[str]:
    named = {key: value for key, value in request.items() if value is not None and key != MORE_WORDS}
    options = [f"--{key}" if value is True else f"--{key}={value}" for key, value in named.items()]
    return options + shlex.split(request.get(MORE_WORDS) or "")


def target_cluster(request: Request, environment: Mapping[str, str] = os.environ) -> str | None:
    return request.get("clusters") or environment.get("SBATCH_CLUSTERS") or environment.get("SLURM_CLUSTERS")


def as_pattern(path: Path) -> str:
    return str(path).replace("%", "%%")


def log_pattern(folder: Path) -> str:
    return f"{as_pattern(folder)}/%j.log"


def submit(
    job: Job, submission: dict[str, Any], request: Request, script: Script, environment: Mapping[str, str] = os.environ
) -> str:
    """Returns the job's id. Its name is on record before sbatch runs, and it is by that name that the id is found."""
    submission = {key: value for key, value in submission.items() if key not in ("job_id", "refused", "unconfirmed")}
    submission |= {
        "name": f"{submission['run']}.{uuid.uuid4().hex[:8]}",
        "cluster": target_cluster(request, environment) or site().get("ClusterName"),
        "user": os.getuid(),
        "time": time.time() + PATIENCE_SECONDS,  # by when sbatch will have ended
    }
    job.note_submission(submission)
    answer = _call_submitit(job.folder / "slurm", request | {"job-name": submission["name"]}, script, environment)
    if not answer.returncode and (found := find_by_name(submission)):
        submission |= found
        if job.submission["name"] == submission["name"]:  # else it has been here so long that it has a successor
            job.note_submission(submission)
        QUEUE.expect(submission)
        return submission["job_id"]
    if answer.returncode <= 0 or _PERHAPS.search(answer.stderr):
        if "job_id" not in job.submission:
            job.note_submission(submission | {"time": time.time()})
        raise TryLater(f"sbatch gave no clear answer ({complaint(answer)}), so the job is looked for by its name")
    job.note_submission(submission | {"refused": True})
    if _NOT_NOW.search(answer.stderr):
        raise TryLater(f"Slurm takes no job right now ({complaint(answer)}); trying again")
    if answer.returncode == NO_SLURM:
        raise UserError("there is no sbatch or srun here; use `--profile local`, or log in to the cluster")
    raise UserError(f"resources: Slurm refused the job of {submission['run']}: {complaint(answer)}")


def _call_submitit(
    folder: Path, request: Request, script: Script, environment: Mapping[str, str]
) -> CompletedProcess[str]:
    """It writes the options into the script, where the site's SBATCH_* variables would win. So those are left out."""
    options = {key: value for key, value in request.items() if value is not None and key != MORE_WORDS}
    outranked = {"SBATCH_" + _VARIABLES.get(key, key.upper().replace("-", "_")) for key in options}
    order = {"options": options, "more_options": list(filter(None, [request.get(MORE_WORDS)])), "script": script}
    write_json(folder / "order.json", order)
    start = f"import sys; sys.path.insert(0, {str(_ROOT)!r}); from {Script.__module__} import main; main()"
    environment = {name: value for name, value in for_a_job(environment).items() if name not in outranked}
    answer = call(sys.executable, "-P", "-c", start, str(folder / "order.json"), environment=environment)
    return CompletedProcess(["sbatch"], answer.returncode, answer.stdout, answer.stderr)


def dry_run(request: Request, environment: Mapping[str, str] = os.environ) -> float | str | None:
    """When the job would start; or why Slurm would not run it; or None if it cannot tell right now."""
    environment = for_a_job(environment) | {"SLURM_TIME_FORMAT": "%s"}
    answer = call("sbatch", "--test-only", *flags(request), "--wrap=true", environment=environment)
    if start := re.search(r"to start at (\d+) ", answer.stderr + answer.stdout):
        return float(start[1])
    is_unclear = answer.returncode <= 0 or _NOT_NOW.search(answer.stderr) or _PERHAPS.search(answer.stderr)
    return None if is_unclear else complaint(answer)


class Pacing:
    """While Slurm takes no jobs, one submission at a time asks again, ever more rarely."""

    def __init__(self) -> None:
        self._pause = self._not_before = 0.0

    @property
    def allows(self) -> bool:
        return time.monotonic() >= self._not_before

    def submit(self, submit: Callable[[], str], show_wait: Callable[[str], None]) -> str | None:
        """Returns the job's id, or None if Slurm has not taken it yet."""
        try:
            job_id, self._pause = submit(), 0
        except TryLater as obstacle:
            job_id, self._pause = None, min(max(2 * self._pause, 10), 120)
            show_wait(str(obstacle))
        self._not_before = time.monotonic() + self._pause
        return job_id


PACING = Pacing()
