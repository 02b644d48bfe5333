"""Training jobs, whichever launcher started them."""

import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from training.launch import local
from training.launch.restarts import FINAL_REASONS
from training.launch.sizes import require_enough_micro_batches
from training.launch.slurm import training_job
from training.launch.slurm.queue import QUEUE, Standing, cancel
from training.settings.run import OPERATIONAL, Settings
from training.store.attempts import Job
from training.store.own import LINEAGES
from training.store.run.platform import require_same_kind_of_device
from training.store.run.spec import RunSpec
from training.store.store import Store
from training.trainer.watch import START_UP_SECONDS


def standing(job: Job) -> Standing:
    """A job is over only when it has said so itself, or Slurm has."""
    while submission := job.submission:
        if submission["launcher"] == "local":
            return Standing(local.state(job))
        if state := job.known_end(submission) or _said_by_last_attempt(job, submission):
            return Standing(state)
        found = QUEUE.standing(job, submission)
        if found.state == "unknown" and job.stop_request.exists() and not _shows_life(job):
            return Standing("cancelled")  # should it start after all, it ends at once
        if found.state in ("queued", "running") or job.submission == submission:  # else it has just left a successor
            return found
    return Standing("none")


def _said_by_last_attempt(job: Job, submission: dict[str, Any]) -> str | None:
    for attempt in job.attempts()[-1:]:
        start, ending = attempt.note("start"), attempt.note("ending")
        is_its_own = all(start.get(key) == submission.get(key) for key in ("job_id", "token"))
        if is_its_own and ending.get("concluded") and ending["reason"] in FINAL_REASONS:
            return "ended"
    return None


def _shows_life(job: Job) -> bool:
    """Whether an attempt has been heard of lately. One that is taken for dead by mistake is fenced by the next."""
    last = [attempt for attempt in job.attempts()[-1:] if not attempt.fenced]
    heard = [max(attempt.note("start").get("started", 0), attempt.note("progress").get("time", 0)) for attempt in last]
    return any(time.time() - moment < START_UP_SECONDS for moment in heard)


def is_alive(job: Job) -> bool:
    return standing(job).is_alive


def submit(spec: RunSpec, run_file: Path, launcher: str, *, again: bool, activation: str | None = None) -> str:
    """`again`: in place of a job that was lost, whose failures go on counting."""
    require_same_kind_of_device(spec)
    require_enough_micro_batches(spec)
    job, store = spec.job, Store(spec.store)
    submission = {
        "launcher": launcher,
        "token": job.submission["token"] if again else uuid.uuid4().hex[:8],
        "run": spec.name,
        "run_file": store.name_of(run_file),
        "experiment": spec.experiment,
    }
    job.stop_request.unlink(missing_ok=True)
    job.failure.unlink(missing_ok=True)
    if launcher == "slurm":
        return training_job.submit(spec, run_file, submission, activation)
    job.note_submission(submission)
    job_id = local.submit(spec, run_file)
    job.note_submission(submission | {"job_id": job_id})
    return job_id


def running_spec(job: Job, store: Store) -> RunSpec | None:
    """What a live job was started with; None if that file is lost."""
    return RunSpec.read_if_sound(store.root / job.submission["run_file"])


def live_jobs(store: Store) -> Iterator[Job]:
    return filter(is_alive, map(Job, sorted(store.root.glob(f"{LINEAGES}/jobs/*"))))


def own_live_jobs(store: Store, experiment: str | None, results: Path) -> Iterator[Job]:
    """Those of one experiment. A job in store format 1 names no id, and is known by its results folder."""
    for job in live_jobs(store):
        named = job.submission.get("experiment")
        if named == experiment or (
            named == store.name_of(results) and (spec := running_spec(job, store)) and spec.results == results
        ):
            yield job


def stop(jobs: list[Job]) -> None:
    """Has the jobs save and end, and waits until they have."""
    for job in jobs:
        job.stop_request.touch()
    QUEUE.backs_off = False
    while jobs := [job for job in jobs if is_alive(job)]:
        for job in jobs:
            if standing(job).state == "queued":
                cancel(job.submission, "--state=PENDING")
        time.sleep(3 if any(job.submission["launcher"] == "slurm" for job in jobs) else 0.1)


def outdated_jobs(store: Store, experiment: str, results: Path, specs: list[RunSpec], launcher: str) -> Iterator[str]:
    """A notice for each live job of the experiment that does not do what the settings say now."""
    current = {spec.job: spec for spec in specs}
    for job in (job for job in own_live_jobs(store, experiment, results) if not job.is_replay):
        what = f"job {job.submission.get('job_id')} is still training run {job.submission['run']}"
        if job not in current:
            yield f"{what} with settings or code that have since changed; `samerun stop --outdated` saves and stops it"
            continue
        then, now = (running_spec(job, store) or current[job]).settings, current[job].settings
        if job.submission["launcher"] != launcher:
            now = _with_site_of(then, now)
        if changed := [key for key in OPERATIONAL if getattr(then, key) != getattr(now, key)]:
            yield f"{what} with the earlier {', '.join(changed)}; to apply the change, `samerun stop` it and call again"


def _with_site_of(then: Settings, now: Settings) -> Settings:
    """Settings that were read without the site's defaults and devices take those from the job."""
    written = now.resources.model_fields_set - {"device", "gpu", "devices_per_node", "sbatch", "jobs", "container"}
    resources = then.resources.model_copy(update={key: getattr(now.resources, key) for key in written})
    return now.model_copy(update={"resources": resources})
