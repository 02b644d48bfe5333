"""What Slurm says of jobs. One call of squeue answers for all of a user's, and what it does not say is unknown."""

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from training.launch.slurm.commands import call, complaint, on_cluster, rows, site
from training.store.attempts import Job

_ENDED = (
    "BOOT_FAIL",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "REVOKED",
    "TIMEOUT",
)
_HELD = ("REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_WAITING = ("PENDING", "REQUEUED", "REQUEUE_FED", *_HELD)
_HOPELESS = re.compile(r"PartitionTimeLimit|(Account|QOS)NotAllowed|(QOS|Assoc)Max\w*Per(Job|Node)")
FORGOTTEN = "FORGOTTEN"  # Slurm drops a job from its list some minutes after its end
SHORTEST_PAUSE, LONGEST_PAUSE = 5, 60
# How long a job may take to show up after an sbatch that gave no answer.
ARRIVAL_SECONDS = 15


class Standing(NamedTuple):
    state: str
    """One of none, queued, running, unknown, cancelled and ended."""
    detail: str | None = None
    """For the user: why it waits, or why nothing is known."""
    slurm_state: str | None = None
    is_hopeless: bool = False
    """It waits for something that will never come."""

    @property
    def is_alive(self) -> bool:
        """Also if that is not known: a second job must never start beside it, and its files must stay."""
        return self.state in ("queued", "running", "unknown")


class Entry(NamedTuple):
    job_id: str
    state: str
    start: str
    reason: str
    partition: str
    name: str


@dataclass
class Listing:
    entries: dict[str, Entry] = field(default_factory=dict)
    silence: str | None = None
    """Why there is no answer."""
    unlisted: dict[str, Standing] = field(default_factory=dict)
    """What a second look has shown of jobs that are not among the entries."""
    taken: float = 0
    changed: float = 0


class Queue:
    def __init__(self) -> None:
        self.backs_off = False
        """For a process that asks for weeks: the longer nothing changes, the more rarely."""
        self._listings: dict[tuple[str | None, int], Listing] = {}

    def standing(self, job: Job, submission: dict[str, Any]) -> Standing:
        name, job_id = job_name(submission), submission.get("job_id")
        if submission.get("refused"):
            return Standing("none")
        user = submission["user"] if "user" in submission else job.folder.stat().st_uid
        listing = self._listing(submission.get("cluster"), user)
        named = [entry for entry in listing.entries.values() if entry.name == name and job_id in (None, entry.job_id)]
        if named:
            return _interpret(max(named, key=lambda entry: (entry.state not in _ENDED, int(entry.job_id))))
        if job_id is None:  # sbatch has not said whether it took the job
            has_had_time = listing.taken > submission.get("time", 0) + ARRIVAL_SECONDS
            if has_had_time and not listing.silence and (user == os.getuid() or _may_see(user)):
                return Standing("none")
            return Standing("unknown", listing.silence or "Slurm has not confirmed the job yet")
        if listing.silence:
            return Standing("unknown", listing.silence)
        if job_id not in listing.unlisted:
            listing.unlisted[job_id] = _second_look(job, submission, user)
        return listing.unlisted[job_id]

    def expect(self, submission: dict[str, Any]) -> None:
        """After a submission, so that nobody asks about the new job before the next round."""
        if listing := self._listings.get((submission["cluster"], submission["user"])):
            listing.changed = time.time()
            listing.unlisted[submission["job_id"]] = Standing("queued")

    def _listing(self, cluster: str | None, user: int) -> Listing:
        old, now = self._listings.get((cluster, user), Listing()), time.time()
        pause = min(max((now - old.changed) / 5, SHORTEST_PAUSE), LONGEST_PAUSE) if self.backs_off else 1
        if now - old.taken < pause:
            return old
        options = ["--all", "--states=all", f"--user={user}", "--noheader", "--format=%i|%T|%S|%r|%P|%j"]
        answer = call("squeue", *on_cluster(cluster), *options)
        new = Listing(taken=time.time(), changed=old.changed or now)
        if answer.returncode:
            new.silence = f"Slurm does not answer ({complaint(answer)})"
        else:
            new.entries = {row[0]: Entry(*row) for row in rows(answer, 6) if row[0].isdigit()}
        if {entry[:2] for entry in new.entries.values()} != {entry[:2] for entry in old.entries.values()}:
            new.changed = now
        self._listings[cluster, user] = new
        return new


QUEUE = Queue()


def job_name(submission: dict[str, Any]) -> str:
    """Recorded before sbatch runs, so that the job is found even if its id is lost."""
    return submission.get("name") or f"{submission['run']}.{submission['token']}"


def find_by_name(submission: dict[str, Any]) -> dict[str, str] | None:
    """Of a job just submitted, the id and cluster. submitit would take a job in a site's banner for this one."""
    cluster, options = submission["cluster"], ["--all", "--states=all", "--noheader", "--format=%i|%j"]
    answer = call("squeue", *on_cluster(cluster), f"--user={submission['user']}", *options)
    for line in answer.stdout.splitlines():
        cluster = line.removeprefix("CLUSTER: ") if line.startswith("CLUSTER: ") else cluster
        job_id, _, name = line.strip().partition("|")
        if name == submission["name"]:
            return {"job_id": job_id, "cluster": cluster}
    return None


def cancel(submission: dict[str, Any], *options: str) -> None:
    call("scancel", *on_cluster(submission.get("cluster")), f"--name={job_name(submission)}", *options)


def _interpret(entry: Entry) -> Standing:
    if entry.state in _ENDED or entry.state == "CANCELLED":
        return Standing("cancelled" if entry.state == "CANCELLED" else "ended", None, entry.state)
    if entry.state not in _WAITING:
        return Standing("running", "Slurm has suspended it" if entry.state == "SUSPENDED" else None, entry.state)
    if entry.state in _HELD or "held" in entry.reason.lower():
        return Standing("queued", f"it is held ({entry.reason}) until `scontrol release {entry.job_id}`", entry.state)
    if entry.reason == "None":
        return Standing("queued", None, entry.state)
    detail = f"it waits for {entry.reason}"
    if entry.start.isdigit() and int(entry.start) > time.time() + LONGEST_PAUSE:
        detail += f", and Slurm expects to start it at {datetime.fromtimestamp(int(entry.start)):%Y-%m-%d %H:%M}"
    # With several partitions, the reason may hold for only one of them.
    return Standing("queued", detail, entry.state, bool(_HOPELESS.match(entry.reason)) and "," not in entry.partition)


def _second_look(job: Job, submission: dict[str, Any], user: int) -> Standing:
    job_id, where = submission["job_id"], on_cluster(submission.get("cluster"))
    answer = call("scontrol", *where, "--oneliner", "show", "job", job_id)
    fields = dict(re.findall(r"\b(JobName|JobState|Reason|StartTime|Partition)=(\S*)", answer.stdout))
    is_renamed = fields.get("JobName") != job_name(submission) and f"{Path(*job.folder.parts[-3:])}/" in answer.stdout
    if is_renamed:  # its script or its log shows whose it is
        with suppress(OSError):
            job.note_submission(submission | {"name": fields["JobName"]})
    if is_renamed or fields.get("JobName") == job_name(submission):
        return _interpret(
            Entry(job_id, *(fields.get(key, "") for key in ("JobState", "StartTime", "Reason", "Partition", "JobName")))
        )
    if not fields and "Invalid job id" not in answer.stderr:
        return Standing("unknown", f"Slurm does not answer ({complaint(answer)})")
    if not _may_see(user):
        way_out = f"If you know that it is gone, create the file {job.stop_request}"
        return Standing("unknown", f"Slurm does not show the jobs of user {user}. {way_out}")
    options = ["--allocations", "--noheader", "--parsable2", "--format=State,JobName%250"]
    recorded = rows(call("sacct", *where, f"--jobs={job_id}", *options), 2)
    state = next((state.split()[0] for state, name in recorded if state and name == job_name(submission)), FORGOTTEN)
    has_ended = state in _ENDED or (state != "CANCELLED" and _was_cut_off(job, job_id))
    standing = Standing("ended" if has_ended else "cancelled", None, state)
    with suppress(OSError):  # a reader of the store may not be allowed to write
        job.note_end(submission, standing.state)
    return standing


def _was_cut_off(job: Job, job_id: str) -> bool:
    """Going by its last attempt. A job that vanished from the queue, or was told to end, may have been cancelled."""
    own = [attempt for attempt in job.attempts()[-1:] if attempt.note("start").get("job_id") == job_id]
    if not own or own[0].note("notice").get("is_requeued"):
        return False
    return (own[0].note("notice") or own[0].note("ending")).get("reason") not in ("interrupted", "terminated")


def _may_see(user: int) -> bool:
    return bool(site()) and (user == os.getuid() or "jobs" not in site().get("PrivateData", ""))
