"""What the batch script of a training job runs: it starts the ranks, and sees to it that the run goes on after them.

One path serves a signal, a crash and a hang, and none of them needs Snakemake to be running. The run goes on in this
job, requeued, or in a successor: a new job that starts when this one has ended.
"""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from training.errors import UserError, notify
from training.launch.restarts import FINAL_REASONS, conclude, may_start
from training.launch.sizes import sizes_of
from training.launch.slurm import containers, gpu_model, own_job, sbatch, training_job
from training.launch.slurm.exclusion import nodes_to_avoid, without_bad_nodes
from training.launch.slurm.own_job import Fate
from training.launch.slurm.queue import cancel
from training.launch.slurm.regrowth import Regrowth
from training.launch.slurm.through_submitit import take_over_requeue
from training.store.attempts import Attempt
from training.store.bad_nodes import bad_nodes
from training.store.files import write_text
from training.store.run.platform import is_bound
from training.store.run.spec import RunSpec
from training.store.sharing import share_with_group
from training.trainer.diagnosis import HOST_MEMORY_ADVICE
from training.trainer.rank import ATTEMPT_VARIABLE

STALE_FILE_SECONDS = 60  # how long NFS keeps what it knows of a file


class Allocation:
    def __init__(self, run_file: Path, activation: str | None = None) -> None:
        self._got_term = self._has_successor = self._regrows = self._has_bad_nodes = False
        self._fate: Fate | None = None
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_got_term", True))
        self._requeue, self._activation = take_over_requeue(), activation
        self._run_file, self._spec = run_file, RunSpec.read(run_file)
        self._job, self._resources = self._spec.job, self._spec.settings.resources
        share_with_group(self._spec.store)
        self._submission = self._job.submission
        self._model: gpu_model.GpuModel | None = None

    def run(self) -> int:
        """Returns the job's exit status."""
        self._await_own_record()
        if not self._claim():
            return 0
        if not may_start(self._spec):
            self._job.note_end(self._submission, "ended")
            return 1
        models = gpu_model.of_this_job(training_job.full_request(self._spec))
        if self._leaves_for_other_gpus(models) or self._leaves_bad_nodes():
            return 0
        nodes = self._take_nodes()
        ranks = nodes * self._resources.ranks_per_node
        attempt = self._job.begin_attempt(own_job.job_id(), ranks, self._spec.trajectory.resume_step())
        if models:
            attempt.write_note(gpu_model.NOTE, **models[0]._asdict())
        status = self._train(attempt, nodes)
        if attempt != self._job.attempts()[-1]:
            return 1  # an orphan: the job has long started again
        self._go_on(attempt, status)
        # Slurm takes status 0 within the grace time for a job that is complete.
        return 0 if attempt.note("ending")["reason"] in (*FINAL_REASONS, "regrown") else 1

    def _await_own_record(self) -> None:
        """A network file system may still show this node the submission before."""
        for _ in range(STALE_FILE_SECONDS):
            names = (self._submission.get("name"), *self._submission.get("unconfirmed", ()))
            if self._submission.get("job_id") == own_job.job_id() or os.environ["SLURM_JOB_NAME"] in names:
                return
            time.sleep(1)
            self._submission = self._job.submission

    def _claim(self) -> bool:
        """False for a job that has been replaced, is the second of two that one submission made, or is over."""
        submission, job_id, name = self._submission, own_job.job_id(), os.environ["SLURM_JOB_NAME"]
        if name in submission.get("unconfirmed", ()) and not self._job.known_end(submission):
            submission |= {"name": name, "after": submission.pop("job_id"), "unconfirmed": []}
        if "job_id" not in submission and submission.get("name") == name:
            submission |= {"job_id": job_id, "cluster": os.environ.get("SLURM_CLUSTER_NAME")}
            self._job.note_submission(submission)
        if submission.get("job_id") != job_id:
            notify("another job has taken the place of this one")
            return False
        if "after" in submission and own_job.was_cancelled(submission["after"]):
            self._job.note_end(submission, "cancelled")
        return not self._job.known_end(submission)

    def _leaves_for_other_gpus(self, models: list[gpu_model.GpuModel]) -> bool:
        """A job that Slurm requeues keeps its first request, with which it may get any model, or several."""
        if not (models and is_bound(self._spec)):
            return False
        self._model = wanted = gpu_model.begun_on(self._spec) or models[0]
        if models == [wanted] or not self._could_get_other_gpus() or self._submission.get("left_for") == list(wanted):
            return False
        notify(f"this job has other GPUs than {' '.join(filter(None, wanted))}, so it leaves the run to one that asks")
        self._submission["left_for"] = list(wanted)  # should that not help, the trainer says why it cannot go on
        return self._submit_successor()

    def _leaves_bad_nodes(self) -> bool:
        """Likewise, it may get a node that has been found out since its submission."""
        if not (held := self._bad_nodes_held()):
            return False
        notify(f"this job has {', '.join(held)}, so it leaves the run to one that does without")
        if not self._job.failure.exists() and self._submit_successor():
            return True
        if is_faulty := any(bad_nodes(self._spec.trajectory.lineage)[name].is_faulty for name in held):
            self._end_for_good()  # Snakemake submits the next, unless the run has failed
        return is_faulty

    def _bad_nodes_held(self) -> list[str]:
        """Those of this job that a new one would not ask for. If there can be no new one, the run has failed."""
        lineage = self._spec.trajectory.lineage
        held = [name for name in own_job.node_names() if name in known] if (known := bad_nodes(lineage)) else []
        try:
            avoided = held and nodes_to_avoid(lineage, self._next_request(), own_job.submitters_environment())
        except UserError as error:
            write_text(self._job.failure, f"an audit: {error}")
            return held
        return [name for name in held if name in avoided]

    def _could_get_other_gpus(self) -> bool:
        first = training_job.full_request(self._spec)
        return gpu_model.asking_for(self._model, first) != first

    def _take_nodes(self) -> int:
        granted = int(os.environ["SLURM_JOB_NUM_NODES"])
        if not self._resources.min_nodes:
            return granted
        nodes = max((size for size in sizes_of(self._spec) if size <= granted), default=granted)
        if nodes < granted:
            own_job.shrink(nodes)
        return nodes

    def _train(self, attempt: Attempt, nodes: int) -> int:
        python = own_job.srun_python(self._resources, containers.for_run(self._spec), nodes, self._spec.code)
        command = [*python, "-m", "training.launch.slurm.rank", str(self._run_file)]
        srun = subprocess.Popen(command, env=os.environ | {ATTEMPT_VARIABLE: str(attempt.folder)})
        regrowth = Regrowth(self._spec, attempt, nodes, self._model)
        while True:
            with suppress(subprocess.TimeoutExpired):
                return srun.wait(0.5)
            if self._got_term and self._fate is None:  # not after the save, which KILL may cut short
                fate = own_job.fate(got_term=True)
                self._fate = None if fate.is_running else fate
                self._got_term = not fate.is_running
                if not fate.is_running:
                    self._follow_up(attempt, fate)
            elif not (self._got_term or self._regrows) and regrowth.is_due() and self._submit_successor():
                self._regrows = True
                srun.send_signal(signal.SIGUSR2)

    def _go_on(self, attempt: Attempt, status: int) -> None:
        fate = self._fate or own_job.fate(got_term=self._got_term)
        interruption = fate.cause
        if not (interruption or fate.is_running):
            interruption = "interrupted"
        elif not interruption and attempt.note("ending").get("reason") == "warned":
            interruption = "regrown" if self._regrows else "time limit"
        elif not interruption and status == 128 + signal.SIGKILL and not attempt.first_fault():
            attempt.report_fault(0, "killed", f"a rank got SIGKILL. If memory ran out, {HOST_MEMORY_ADVICE}")
        self._has_bad_nodes = attempt.note("ending").get("reason") not in FINAL_REASONS and bool(self._bad_nodes_held())
        if not conclude(self._spec, attempt, interruption):
            self._end_for_good()
        elif self._fate is None:  # concluding takes time, in which the job may have been cancelled
            self._follow_up(attempt, own_job.fate(got_term=self._got_term) if fate.is_running else fate)

    def _follow_up(self, attempt: Attempt, fate: Fate) -> None:
        if fate.is_running:
            if not self._has_successor:
                self._restart(attempt)
            return
        attempt.write_note("notice", reason=fate.cause or "interrupted", is_requeued=fate.is_requeued)
        if fate.cause and not fate.is_requeued:
            self._submit_successor()
        elif not fate.is_requeued:
            self._withdraw_successor()  # it was cancelled, and stays so

    def _restart(self, attempt: Attempt) -> None:
        # A requeued job keeps its first request, and a size or a time limit that has been cut.
        may_be_cut = self._resources.min_nodes or "time-min" in training_job.full_request(self._spec)
        if (may_be_cut or self._has_bad_nodes or self._could_get_other_gpus()) and self._submit_successor():
            return
        for _ in range(2):
            if self._requeue() or not own_job.fate(got_term=self._got_term).is_running:
                attempt.write_note("notice", reason=attempt.note("ending")["reason"], is_requeued=True)
                return
        self._submit_successor()

    def _next_request(self) -> sbatch.Request:
        request = gpu_model.asking_for(self._model, training_job.full_request(self._spec))
        return request | dict.fromkeys(training_job.FOR_THE_FIRST_JOB)

    def _submit_successor(self) -> bool:
        if self._has_successor or self._job.submission.get("job_id") != own_job.job_id():
            return self._has_successor
        environment = own_job.submitters_environment()
        submission = self._submission | {"after": own_job.job_id()}
        script = training_job.script_of(self._spec, self._run_file, self._activation)
        try:
            request = without_bad_nodes(self._spec.trajectory.lineage, self._next_request(), environment)
            request |= {"dependency": f"afterany:{own_job.job_id()}"}
            sbatch.submit(self._job, submission, request, script, environment)
        except (sbatch.TryLater, UserError) as error:
            tried = self._job.submission
            # Slurm may have taken it after all.
            if not (tried.get("refused") or tried.get("job_id") == own_job.job_id()):
                self._submission["unconfirmed"] = [*self._submission.get("unconfirmed", []), tried["name"]]
            self._job.note_submission(self._submission)
            notify(f"warning: this job could not submit the next one: {error}")
            return False
        own_job.forbid_requeue()
        self._has_successor = True
        return True

    def _withdraw_successor(self) -> None:
        successor = self._job.submission
        if self._has_successor and successor.get("after") == own_job.job_id():
            cancel(successor)
        elif successor.get("job_id") != own_job.job_id():
            return  # someone has submitted the run anew
        self._submission.pop("unconfirmed", None)
        self._job.note_submission(self._submission)

    def _end_for_good(self) -> None:
        own_job.forbid_requeue()
        self._withdraw_successor()
        self._job.note_end(self._submission, "ended")


def run(run_file: str, activation: str | None) -> int:
    return Allocation(Path(run_file), activation).run()
