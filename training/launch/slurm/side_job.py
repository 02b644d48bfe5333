"""A job beside training, such as an evaluation: submitted, and submitted again if the cluster cuts it short."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from training.errors import UserError, notify
from training.launch.shell import last_words
from training.launch.slurm import sbatch
from training.launch.slurm.partitions import time_limit
from training.launch.slurm.queue import QUEUE, Standing, cancel
from training.launch.slurm.sbatch import PACING, Request
from training.run.side_jobs import Needs
from training.settings.resources import Resources, SideJob, minutes_of
from training.store.attempts import Job
from training.store.files import write_text
from training.terminal.board import BOARD

_CUT_SHORT = ("PREEMPTED", "NODE_FAIL", "BOOT_FAIL")
MAX_SUBMISSIONS = 30
A_YEAR = 365 * 24 * 60


def request(resources: Resources, given: SideJob, needs: Needs) -> Request:
    """What the user has set for this kind of job, or else what follows from the work."""
    on_devices = needs.kind == "evaluate"
    partition = resources.partition if on_devices else resources.cpu_partition or resources.partition
    wanted: Request = {
        "nodes": 1,
        "partition": given.partition or partition,
        "account": given.account or resources.account,
        "qos": given.qos or resources.qos,
        "constraint": given.constraint or (resources.constraint if on_devices and not given.partition else None),
        "time": minutes_of(given.time) if given.time else None,
        "mem": given.memory_mb or needs.memory_bytes >> 20,
        "gres": f"gpu:{needs.gpus}" if needs.gpus else None,
        "cpus-per-task": given.cpus or resources.cpus_per_device or needs.cores,
        "clusters": resources.sbatch.get("clusters"),
        "no-requeue": True,  # whoever waits for it submits it again
        **{key.replace("_", "-"): value for key, value in given.sbatch.items()},
    }
    if wanted["time"] is None:
        wanted["time"] = min(needs.minutes, longest_minutes(resources, wanted))
    return wanted


def longest_minutes(resources: Resources, wanted: Request) -> int:
    """How far an estimated time may go."""
    return min(filter(None, (resources.minutes, time_limit(wanted), A_YEAR)))


@dataclass(eq=False)
class SideJobWaiter:
    label: str
    script: Path
    """The frozen action."""
    receipt: Path
    request: Request
    may_grow: dict[str, int]
    """Of `time` and `mem`, those that were estimated, and how far they may be raised if the estimate was too low."""
    retries: int
    activation: str | None = None

    def __post_init__(self) -> None:
        self._job = Job(self.script.with_suffix(".job"))
        self._failure = self._job.folder / "failed"
        self._stage, self._submissions = self.script.parent.name, 0

    def poll(self) -> bool:
        """Returns whether the work is done."""
        submission = self._job.submission
        if (mistake := self.script.with_suffix(".error")).exists():
            raise UserError(mistake.read_text(encoding="utf-8"))
        if self.receipt.exists():
            return self._finish()
        standing = QUEUE.standing(self._job, submission) if submission else Standing("none")
        if standing.slurm_state == "COMPLETED":
            return self._finish()
        if standing.is_hopeless:
            self.cancel()
            raise UserError(f"resources.jobs: the job to {self.label} can never start: {standing.detail}")
        if standing.is_alive:
            BOARD.job_waits(self._stage, self.label, standing.detail)
        has_failed = standing.state == "unknown" and self._failure.exists()
        if (has_failed or standing.state in ("ended", "cancelled")) and not self.receipt.exists():
            self._require_another_chance(standing.slurm_state or "FAILED")
            self._job.note_submission({})
        elif standing.state == "none" and PACING.allows:
            self._submit()
        return False

    def cancel(self) -> None:
        if submission := self._job.submission:
            cancel(submission)

    def _submit(self) -> None:
        folder = self._job.folder
        command = shlex.join(["bash", str(self.script), str(self.receipt.absolute())])
        on_failure = f"touch {shlex.quote(str(self._failure))}; exit 1"
        write_text(folder / "job.sh", f"#!/bin/bash\n{self.activation or ''}\n{command} || {{ {on_failure}; }}\n")
        self._failure.unlink(missing_ok=True)
        request = {"output": sbatch.log_pattern(folder), "comment": f"rule_{self._stage}"} | self.request
        try:
            sbatch.submit(self._job, {"run": self._stage}, request, folder / "job.sh")
        except sbatch.TryLater as obstacle:
            PACING.note(accepted=False)
            BOARD.job_waits(self._stage, self.label, str(obstacle))
        else:
            PACING.note(accepted=True)

    def _require_another_chance(self, ending: str) -> None:
        self._submissions += 1
        short_of = {"TIMEOUT": "time", "OUT_OF_MEMORY": "mem"}.get(ending, "")
        if short_of in self.may_grow and self.request[short_of] < self.may_grow[short_of]:
            self.request[short_of] = min(2 * self.request[short_of], self.may_grow[short_of])
        elif ending not in _CUT_SHORT:
            self.retries -= 1
        if self.retries < 0 or self._submissions >= MAX_SUBMISSIONS:
            log = self._job.folder / f"{self._job.submission.get('job_id')}.log"
            cause = "ask for more in resources.jobs" if short_of else last_words(log) or "its log is empty"
            raise UserError(f"the job to {self.label} ended as {ending}: {cause}. Log: {log}")
        notify(f"{self.label}: the job ended as {ending}; submitting it again")

    def _finish(self) -> bool:
        """Passes on what the job had to say to the user."""
        for log in sorted(self._job.folder.glob("*.log")):
            for line in log.read_text(encoding="utf-8", errors="replace").splitlines():
                BOARD.relay(line)
        return True
