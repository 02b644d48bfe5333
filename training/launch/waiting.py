"""The `train` rule's work: make sure that the run's job exists, and wait until a step is committed."""

import os
import time
from functools import partial
from pathlib import Path

from filelock import FileLock

from training.devices.local import usable_cores
from training.engine.loop.rollback import after_all_rollbacks
from training.engine.loop.schedule import batch_number
from training.errors import UserError, notify
from training.launch import jobs
from training.launch.devices import count_local_gpus
from training.launch.restarts import may_start
from training.launch.slurm.queue import Standing, cancel
from training.launch.slurm.sbatch import PACING
from training.launch.terminal.board import BOARD
from training.store.attempts import Job
from training.store.run.spec import RunSpec
from training.store.store import Store
from training.store.trajectory import Trajectory
from training.trainer.audit import account as audits
from training.trainer.pace import slow_nodes
from training.trainer.rollback import account

OWNER_VARIABLE = "SAMERUN_OWNER"


def wait_for_step(run: Path, step: int, launcher: str) -> None:
    """One job trains the whole run, and goes on when this returns."""
    waiter = Waiter(run, step, launcher)
    while not waiter.poll():
        _exit_if_orphaned()
        time.sleep(0.1)


class Waiter:
    def __init__(self, run_file: Path, step: int, launcher: str, activation: str | None = None) -> None:
        self._run_file, self._step, self._launcher, self._activation = run_file, step, launcher, activation
        self._spec = RunSpec.read(run_file)
        self._job = self._spec.job
        # Shared by the waiters of one call, so that the next does not revive a job that was cancelled in between.
        self._followed = run_file.with_suffix(f".followed-to-{self._spec.goal}")
        self._losses: list[int] = []
        self._said: set[str] = set()
        self._state = "none"
        self._started = self._next_look = self._next_report = time.monotonic()

    @property
    def _trajectory(self) -> Trajectory:
        return self._spec.trajectory

    def poll(self) -> bool:
        """Returns whether the step is committed. It is attentive at first, and gentle on a run of weeks."""
        now = time.monotonic()
        if now < self._next_look:
            return False
        self._next_look = now + min((now - self._started) / 200, 5)
        if self._job.refusal.exists() and not jobs.is_alive(self._job):  # the run itself is not the worse for it
            self._say(f"warning: the replay is given up, since {self._job.refusal.read_text()}")
            BOARD.update(self._spec.name, state="stopped", message=None, eta_seconds=None)
            return True
        if self._is_done():
            self._report()
            if diverged := self._spec.divergence():
                notify(f"{self._spec.name} diverged: the loss or its gradient was not finite at step {diverged.step}")
            if diverged or self._step == self._spec.goal:
                state = "diverged" if diverged else "finished" if self._step == self._trajectory.steps else "pending"
                BOARD.update(self._spec.name, state=state, message=None, eta_seconds=None)
            return True
        self._ensure_job()
        if now >= self._next_report:
            self._next_report = now + min(1 + (now - self._started) / 20, 10 if BOARD.is_live else 60)
            self._report()
        return False

    def cancel(self) -> None:
        """The job is not this waiter's to end."""

    def _show_wait(self, why: str) -> None:
        BOARD.waits(self._spec.name, "waiting", why)

    def _is_done(self) -> bool:
        self._spec = self._spec.current()
        if not self._is_reached():
            return False
        # The job may be about to note a rollback, or the steps may come from a run without `rollback`.
        if (trajectory := after_all_rollbacks(self._trajectory, self._spec.settings.train)) is self._trajectory:
            return True
        trajectory.note_rollbacks()
        return self._is_done()

    def _is_reached(self) -> bool:
        trajectory, head = self._trajectory, self._trajectory.head()
        is_branch = self._step in self._spec.claim.branches
        if self._step == trajectory.steps:
            is_enough = head and (head.resumable if is_branch else trajectory.retrace or head.has("weights"))
            saved = is_enough and head and head.step == trajectory.steps
            return bool(saved or self._spec.divergence()) and self._has_wound_up()
        if self._step == self._spec.pause_at:
            return bool(trajectory.resume_step() >= self._step or self._spec.divergence()) and self._has_wound_up()
        if trajectory.retrace:  # it saves all that is asked of it on its way
            return bool(head and head.step >= self._step)
        if head and head.step >= self._step:
            kept = (
                each.step in (self._step, trajectory.steps) and each.has("weights")
                for each in trajectory.stored(self._step - 1)
            )
            if (not is_branch and any(kept)) or trajectory.resume_step() >= max(self._step, 1):
                return True
        return bool(self._spec.divergence())

    def _has_wound_up(self) -> bool:
        attempts = self._job.attempts()
        ending = attempts[-1].note("ending") if attempts else {}
        concluded = ending.get("concluded") and ending["reason"] in ("finished", "diverged")
        return concluded or not jobs.is_alive(self._job)

    def _ensure_job(self) -> None:
        if self._follows(jobs.standing(self._job)):
            return
        with FileLock(Store(self._spec.store).lock):
            standing = jobs.standing(self._job)
            if self._follows(standing) or self._is_done() or self._job.refusal.exists():
                return
            again = self._followed.exists()
            if again and (standing.state != "none" or self._job.stop_request.exists()):
                self._require_accident(standing.state)
            if obstacle := self._obstacle():
                self._show_wait(obstacle)
            elif PACING.allows:
                if again and standing.state != "none" and standing.slurm_state != "PREEMPTED":
                    self._losses.append(self._trajectory.resume_step())
                self._submit(again=again)

    def _follows(self, standing: Standing) -> bool:
        """Whether there is a job to wait for."""
        self._state = standing.state
        if not standing.is_alive:
            return False
        submission = self._job.submission
        job = f"job {submission.get('job_id', submission.get('name'))}"
        if not (self._followed.exists() or self._job.stop_request.exists()):
            self._say(f"attached to {job}")
            self._followed.touch()
        if standing.is_hopeless and submission["run_file"] == Store(self._spec.store).name_of(self._run_file):
            cancel(submission, "--state=PENDING")
            raise UserError(f"resources: {job} of run {self._spec.name} can never start: {standing.detail}")
        if standing.detail:
            BOARD.waits(self._spec.name, standing.state, f"{job}: {standing.detail}")
        elif standing.state != "running":
            BOARD.update(self._spec.name, state=standing.state, message=None)
        return True

    def _submit(self, *, again: bool) -> None:
        submit = partial(
            jobs.submit, self._spec, self._run_file, self._launcher, again=again, activation=self._activation
        )
        if job_id := PACING.submit(submit, self._show_wait):
            self._say(f"started job {job_id}")
            for message in account.news_at_start(self._trajectory):
                self._say(message)
        self._followed.touch()

    def _require_accident(self, state: str) -> None:
        """A job that was lost is replaced; one that was ended on purpose, or gave up, is not."""
        name, job = self._spec.name, self._job
        step = self._trajectory.resume_step()
        if job.stop_request.exists() or (state == "cancelled" and not job.failure.exists()):
            how = "stopped" if job.stop_request.exists() else "cancelled"
            raise UserError(f"run {name} was {how}; the same command goes on from step {step}")
        if not may_start(self._spec):
            raise UserError(f"run {name} failed after {job.failure.read_text()}")
        if self._losses.count(step) >= self._spec.settings.resources.max_restarts:
            raise UserError(f"run {name}: its job keeps ending without progress; see the logs in {job.folder}")

    def _obstacle(self) -> str | None:
        store, resources = Store(self._spec.store), self._spec.settings.resources
        for job in map(Job, self._trajectory.lineage.glob("jobs/*")):
            if jobs.is_alive(job) and (running := jobs.running_spec(job, store)):
                other = running.trajectory
                shared = self._trajectory.shared_steps(other)
                if max(self._trajectory.resume_step(), other.resume_step()) < shared:
                    return f"waiting for job {job.submission.get('job_id')}, which trains the same steps up to {shared}"
        limit = resources.max_parallel_runs
        if limit is None and self._launcher == "local":
            devices = count_local_gpus() if resources.device == "cuda" else usable_cores()
            limit = max(1, devices // max(resources.ranks, self._spec.cores))
        if limit and len(list(jobs.own_live_jobs(store, self._spec.experiment, self._spec.results))) >= limit:
            return f"waiting for its turn, since {limit} run(s) train at once (resources.max_parallel_runs)"
        return None

    def _report(self) -> None:
        token = self._job.submission.get("token") if self._followed.exists() else ""
        attempts = [attempt for attempt in self._job.attempts()[-2:] if attempt.note("start").get("token") == token]
        for attempt in attempts:
            for warning in attempt.note("setup").get("warnings", []):
                self._say(f"warning: {warning}", remember=True)
            ending = attempt.note("ending")
            if ending.get("concluded") and ending["reason"] not in ("finished", "diverged"):
                self._say(f"attempt {int(attempt.folder.name)} ended: {ending['reason']}", remember=True)
        news = [*account.news(self._trajectory), *audits.news(attempts), *slow_nodes.news(attempts)]
        for message in news if attempts else ():
            self._say(message, remember=True)
        progress = attempts[-1].note("progress") if attempts else None
        if progress and progress["batch"] != batch_number(self._trajectory, progress["step"]):
            progress = None  # of an abandoned step
        if self._state == "running":
            BOARD.update(self._spec.name, state="running" if progress else "starting", message=None)
        if progress:
            BOARD.progress(self._spec.name, self._trajectory.steps, progress)

    def _say(self, message: str, *, remember: bool = False) -> None:
        """Each message once. With `remember`, once among all waiters of this call."""
        if message in self._said or (remember and message in self._followed.read_text()):
            return
        self._said.add(message)
        notify(f"{self._spec.name}: {message}")
        if remember:
            with self._followed.open("a") as file:
                file.write(message + "\n")


def _exit_if_orphaned() -> None:
    """A killed Snakemake leaves its rules running. The job goes on, but nobody needs this waiter."""
    try:
        os.kill(int(os.environ.get(OWNER_VARIABLE, os.getpid())), 0)
    except ProcessLookupError:
        raise SystemExit(1) from None
