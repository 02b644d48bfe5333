"""A job beside training, such as an evaluation: submitted, and submitted again if the cluster cuts it short."""

import shlex
from pathlib import Path

from training.errors import UserError, notify
from training.launch.actions import FrozenAction
from training.launch.shell import last_words
from training.launch.side_jobs import Needs
from training.launch.slurm import sbatch
from training.launch.slurm.exclusion import without_bad_nodes
from training.launch.slurm.partitions import time_limit
from training.launch.slurm.queue import QUEUE, Standing, cancel
from training.launch.slurm.sbatch import PACING, Request
from training.launch.slurm.through_submitit import Script
from training.launch.terminal.board import BOARD
from training.settings.resources import Resources, SideJob, minutes_of
from training.store.attempts import Job
from training.store.run.spec import RunSpec

_CUT_SHORT = ("PREEMPTED", "NODE_FAIL", "BOOT_FAIL")
MAX_SUBMISSIONS = 30
MEMORY_GROWTH = 8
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
        **{key.replace("_", "-"): value for key, value in given.sbatch.items()},
    }
    if wanted["time"] is None:
        wanted["time"] = min(needs.minutes, longest_minutes(resources.minutes, wanted))
    return wanted


def longest_minutes(most_minutes: int | None, wanted: Request) -> int:
    """How far an estimated time may go."""
    return min(filter(None, (most_minutes, time_limit(wanted), A_YEAR)))


class SideJobWaiter:
    def __init__(self, action: FrozenAction, request: Request, log: Path, retries: int, activation: str | None) -> None:
        self._action, self._log, self._retries, self._activation = action, log.absolute(), retries, activation
        self._request: Request = {
            "output": sbatch.as_pattern(self._log),
            "comment": f"rule_{action.stage}",
            "no-requeue": True,
        } | request
        self._most_memory = MEMORY_GROWTH * int(request["mem"]) if "mem" in action.estimated else 0
        self._submissions = 0
        self._job = Job(action.file.with_suffix(".job"))
        self._failure = self._job.folder / "failed"

    def poll(self) -> bool:
        action, submission = self._action, self._job.submission
        if action.mistake.exists():
            raise UserError(action.mistake.read_text(encoding="utf-8"))
        if action.receipt.exists():
            return self._finish()
        standing = QUEUE.standing(self._job, submission) if submission else Standing("none")
        if standing.slurm_state == "COMPLETED":
            return self._finish()
        if standing.is_hopeless:
            self.cancel()
            raise UserError(f"resources.jobs: the job to {action.label} can never start: {standing.detail}")
        if standing.is_alive:
            self._show_wait(standing.detail or "")
        has_failed = standing.state == "unknown" and self._failure.exists()
        if (has_failed or standing.state in ("ended", "cancelled")) and not action.receipt.exists():
            self._require_another_chance(standing.slurm_state or "FAILED")
            self._job.note_submission({})
        elif standing.state == "none" and PACING.allows:
            PACING.submit(self._submit, self._show_wait)
        return False

    def cancel(self) -> None:
        if submission := self._job.submission:
            cancel(submission)

    def _show_wait(self, why: str) -> None:
        BOARD.job_waits(self._action.stage, self._action.label, why)

    def _submit(self) -> str:
        self._failure.unlink(missing_ok=True)
        command, on_failure = shlex.join(["bash", str(self._action.script)]), shlex.join(["touch", str(self._failure)])
        script = Script([self._activation or "", f"{command} || {{ {on_failure}; exit 1; }}"])
        request, run_file = self._request, self._action.arguments.get("run")
        if run_file:
            request = without_bad_nodes(RunSpec.read(Path(run_file)).trajectory.lineage, request)
        return sbatch.submit(self._job, {"run": self._action.stage}, request, script)

    def _require_another_chance(self, ending: str) -> None:
        """An estimate that has proved too low is doubled."""
        self._submissions += 1
        request, label = self._request, self._action.label
        short_of = {"TIMEOUT": "time", "OUT_OF_MEMORY": "mem"}.get(ending, "")
        most = longest_minutes(self._action.most_minutes, request) if short_of == "time" else self._most_memory
        if short_of in self._action.estimated and request[short_of] < most:
            request[short_of] = min(2 * request[short_of], most)
        elif ending not in _CUT_SHORT:
            self._retries -= 1
        if self._retries < 0 or self._submissions >= MAX_SUBMISSIONS:
            cause = "ask for more in resources.jobs" if short_of else last_words(self._log) or "its log is empty"
            raise UserError(f"the job to {label} ended as {ending}: {cause}. Log: {self._log}")
        notify(f"{label}: the job ended as {ending}; submitting it again")

    def _finish(self) -> bool:
        BOARD.relay_log(self._log)
        return True
