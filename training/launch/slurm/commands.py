"""Calls of Slurm's commands, any of which may be missing, fail or hang, and the variables that a job gets."""

import math
import os
import re
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path

PATIENCE_SECONDS = 90
# With these, users and sites change what a command lists, or on which cluster. An answer must not depend on them.
_PREFERENCES = ("SQUEUE_", "SINFO_", "SCONTROL_", "SCANCEL_", "SACCT_", "SLURM_CLUSTERS")
_site: dict[str, str] = {}
_site_asked = -math.inf


def call(
    *words: str, environment: dict[str, str] | None = None, folder: Path | None = None
) -> subprocess.CompletedProcess[str]:
    """Never raises: a command that is missing or hangs has failed, and `stderr` says how."""
    if environment is None:
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_PREFERENCES)}
        environment["SLURM_TIME_FORMAT"] = "%s"
    try:
        return subprocess.run(
            words,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=PATIENCE_SECONDS,
            env=environment,
            cwd=folder,
            start_new_session=True,  # Ctrl-C must not cut off an sbatch whose job is already accepted
        )
    except OSError as error:
        return subprocess.CompletedProcess(words, 127, "", f"{words[0]}: {error.strerror}")
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(words, 124, "", f"{words[0]}: timed out")


def insist(*words: str) -> subprocess.CompletedProcess[str]:
    """For an answer that cannot wait for the next round."""
    for pause in (1, 2):
        if (answer := call(*words)).returncode in (0, 127):
            return answer
        time.sleep(pause)
    return call(*words)


def complaint(answer: subprocess.CompletedProcess[str]) -> str:
    return " ".join(answer.stderr.split()[-60:]) or f"{answer.args[0]} ended with status {answer.returncode}"


def rows(answer: subprocess.CompletedProcess[str], columns: int) -> list[list[str]]:
    """The lines whose fields are set apart by `|`. That leaves out banners and the heading of a cluster."""
    split = ([field.strip() for field in line.split("|", columns - 1)] for line in answer.stdout.splitlines())
    return [fields for fields in split if len(fields) == columns]


def on_cluster(cluster: str | None) -> list[str]:
    return [f"--clusters={cluster}"] if cluster and cluster != site().get("ClusterName") else []


def site() -> dict[str, str]:
    """The settings of this host's cluster; empty while Slurm does not tell."""
    global _site_asked
    if not _site and time.monotonic() - _site_asked > 30:
        _site_asked = time.monotonic()
        _site.update(re.findall(r"^(\w+) *= (.*)$", call("scontrol", "show", "config").stdout, re.MULTILINE))
    return _site


_OF_SLURM = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_")
# Inside a job, Slurm's variables describe that job. Only these are the site's.
_OF_THE_SITE = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_MPI_TYPE")
_OF_THIS_HOST = (
    "TMPDIR",
    "TMP",
    "TEMP",
    "TEMPDIR",
    "XDG_RUNTIME_DIR",
    "CUDA_VISIBLE_DEVICES",
    "VECLIB_MAXIMUM_THREADS",
)
_OF_A_RANK = ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_MAKE_SBATCH_DO_SOMETHING_ELSE = ("SBATCH_WAIT", "SBATCH_ARRAY_INX")
_DROPPED = {*_OF_THIS_HOST, *_OF_A_RANK, *_MAKE_SBATCH_DO_SOMETHING_ELSE}


def of_enclosing_job(environment: Mapping[str, str]) -> list[str]:
    is_inside = "SLURM_JOB_ID" in environment
    return [name for name in environment if is_inside and name.startswith(_OF_SLURM) and name not in _OF_THE_SITE]


def for_a_job(environment: Mapping[str, str]) -> dict[str, str]:
    dropped = _DROPPED.union(of_enclosing_job(environment))
    return {
        name: value for name, value in environment.items() if name not in dropped and not name.endswith("_NUM_THREADS")
    }
