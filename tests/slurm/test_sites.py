"""Sites that are not tidy. Each is the real Slurm, configured so or with a wrapper around one of its commands."""

import json
import os
import pwd
import signal
import subprocess
import sys
import time

import pytest

from tests.support.faults import says, started, stepping
from tests.support.lab import wait_until
from training.plan.actions import PREPARATION

pytestmark = pytest.mark.slurm

RESOURCES = {"device": "cpu", "partition": "gpu"}
RUN = {"train.steps": 200, "evaluation.inline": True, "resources": RESOURCES}
TIMED_OUT = 'echo "error: Socket timed out on send/recv operation" >&2; exit 1'
MOODY_SBATCH = f"""
echo "Welcome to the cluster. Maintenance is on day 12, ask about job 99999"
if grep -qs -- --job-name=main. "$1"; then
    once limit && {{ echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1; }}
    once time-out && {{ "$real" "$@" >/dev/null; {TIMED_OUT}; }}
fi
"""


def status(cluster, lab):
    [row] = json.loads(cluster.samerun(lab, "status", "--json"))
    return row["state"], row["message"]


def training_jobs(cluster):
    return [name for name in cluster.jobs("%j") if name.startswith("main.")]


def repeats_no_step(lab):
    allocations = lab.manifest()["allocations"]
    return [each["first_step"] for each in allocations[1:]] == [each["last_step"] + 1 for each in allocations[:-1]]


def test_one_job_although_slurm_hides_it_is_silent_holds_it_and_suspends_it(cluster, new_lab, faults, undisturbed):
    lab = new_lab(RUN | {"resources.hang_minutes": 0.2, "resources.nodes": 2})
    lab.run(PREPARATION)
    cluster.set_partition("Hidden=YES")
    cluster.wrap("sbatch", MOODY_SBATCH)
    cluster.variables = {"SQUEUE_PARTITION": "cpu", "SQUEUE_STATES": "PENDING", "SLURM_CLUSTERS_NOTE": "kept"}
    cluster.variables |= {"SBATCH_TIMELIMIT": "7", "SBATCH_MEM_PER_NODE": "1234", "SBATCH_PARTITION": "cpu"}
    cluster.variables |= {"TMPDIR": cluster.home, "OMP_NUM_THREADS": "0"}
    faults.brake()
    call = cluster.snakemake(lab)
    says(call, "QOSMaxSubmitJobPerUserLimit")
    job = started(lab).job
    attempt = stepping(job)
    [job_id] = cluster.jobs()
    assert cluster.jobs("%P %l %m") == ["gpu 4:00:00 1234M"]  # the site's variables count where samerun is silent
    for rank in cluster.ranks().values():
        assert rank.get("TMPDIR", "/tmp") == "/tmp" and "OMP_NUM_THREADS" not in rank
        assert rank["SLURM_CLUSTERS_NOTE"] == "kept" and rank["SLURM_JOB_UID"] != "0"
    assert status(cluster, lab) == ("running", None)

    cluster.call("scontrol", "suspend", job_id)
    resume_at = time.monotonic() + 20  # well beyond hang_minutes
    assert status(cluster, lab) == ("running", f"job {job_id}: Slurm has suspended it")
    cluster.wrap("squeue", "exit 0")  # lists nothing
    assert status(cluster, lab)[0] == "running"
    cluster.wrap("squeue", 'echo "squeue: command not found" >&2; exit 127')
    state, message = status(cluster, lab)
    assert state == "unknown" and "command not found" in message
    says(call, "Slurm does not answer")
    time.sleep(max(0, resume_at - time.monotonic()))
    step = attempt.note("progress")["step"]
    cluster.call("scontrol", "resume", job_id)
    wait_until(lambda: attempt.note("progress")["step"] > step + 2 or attempt.fenced, "steps after the suspension")
    assert not attempt.fenced

    cluster.wrap("squeue", f"[[ $SLURM_JOB_ID ]] && once silence && {{ {TIMED_OUT}; }}")
    cluster.call("scancel", "--signal=USR2", job_id)
    attempt = stepping(job, after=attempt)
    assert (cluster.wrappers / "silence.done").exists()
    assert f"Requeued job {job_id}" in (job.folder / f"slurm/{job_id}.log").read_text()  # submitit's words

    cluster.call("scontrol", "requeuehold", job_id)
    says(call, f"until `scontrol release {job_id}`")
    assert status(cluster, lab)[0] == "queued"
    faults.release()
    cluster.call("scontrol", "release", job_id)
    lab.finish(call)
    assert lab.outcome() == undisturbed(200) and repeats_no_step(lab) and len(training_jobs(cluster)) == 1

    # Since 24.05, Slurm requeues a job that finishes in its grace time, unless the job forbids it.
    assert "Requeue=0" in cluster.call("scontrol", "-a", "show", "job", job_id)
    script = cluster.call(
        "cat", *(file for file in job.folder.glob("slurm/.sub*") if job.submission["name"] in file.read_text())
    )
    as_requeued = {"SLURM_JOB_ID": job_id, "SLURM_JOB_NAME": job.submission["name"]}
    subprocess.run(["bash", "-c", script], env=os.environ | as_requeued, check=True)
    assert len(job.attempts()) == 3


def test_a_run_goes_on_by_itself_where_slurm_does_not_requeue_it(cluster, new_lab, faults, undisturbed):
    lab = new_lab(RUN | {"resources.setup": ["export TIMES=$((TIMES + 1))"]})
    lab.run(PREPARATION)
    cluster.set_partition("PreemptMode=CANCEL", "GraceTime=0")
    cluster.wrap("sbatch", 'set -- --no-requeue "$@"')  # as a site's submit filter would
    cluster.variables = {"SBATCH_EXPORT": "PATH,HOME,PYTHONPATH,TEST_FAULTS,SLURM_CONF"}
    faults.brake()
    call = cluster.snakemake(lab)
    job = started(lab).job
    attempt = stepping(job)
    os.killpg(call.pid, signal.SIGKILL)

    cluster.preempt()
    attempt = stepping(job, after=attempt)
    cluster.call("scancel", "--signal=USR2", job.submission["job_id"])
    attempt = stepping(job, after=attempt)
    assert {rank["TIMES"] for rank in cluster.ranks().values()} == {"1"}
    assert cluster.jobs("%T") == ["PREEMPTED", "FAILED", "RUNNING"]

    cluster.call("scancel", job.submission["job_id"])
    wait_until(lambda: not cluster.jobs(states="running,completing"), "the cancelled job to end", pause=0.5)
    assert len(cluster.jobs()) == 3 and status(cluster, lab)[0] == "stopped"
    faults.release()
    lab.finish(cluster.snakemake(lab))
    assert lab.outcome() == undisturbed(200) and repeats_no_step(lab)
    reasons = [allocation["reason"] for allocation in lab.manifest()["allocations"]]
    assert reasons == ["preempted", "time limit", "interrupted", "finished"]


def test_side_jobs_ask_for_their_own_and_come_back_after_a_preemption_or_a_purge(cluster, new_lab):
    gate = 'until [ -e "$HOME/go" ]; do sleep 0.5; done'
    side_jobs = {"tokenize": {"partition": "gpu", "time": "7"}, "evaluate": {"partition": "cpu", "memory": "2G"}}
    resources = RESOURCES | {"memory": "15G", "time": "24:00:00", "setup": [gate], "jobs": side_jobs}
    lab = new_lab({"resources": resources})
    cluster.set_partition("GraceTime=0")
    call = cluster.snakemake(lab, "--set-resources", "export:runtime=9")
    wait_until(lambda: cluster.jobs(states="running") or call.poll(), "the first job", pause=0.5)
    cluster.preempt()
    says(call, "ended as PREEMPTED")
    [purged] = wait_until(lambda: cluster.jobs(states="running"), "the second job", pause=0.5)
    cluster.wrap("squeue", f'"$real" "$@" | grep -v "^{purged}|"; exit 0')
    cluster.wrap("scontrol", f'[[ $* == *"job {purged}" ]] && {{ echo "Invalid job id specified" >&2; exit 1; }}')
    cluster.call("scancel", purged)
    says(call, "ended as FORGOTTEN")
    (cluster.home / "go").touch()
    lab.finish(call)
    asked = {name.split(".")[0]: rest for name, *rest in map(str.split, cluster.jobs("%j %P %l %m"))}
    assert asked == {
        **{stage: ["gpu", "7:00", "6000M"] for stage in ("train_tokenizer", "tokenize", "check")},
        "main": ["gpu", "1-00:00:00", "15G"],
        "evaluate": ["cpu", "21:00", "2G"],
        "export": ["gpu", "9:00", "3G"],
    }
    assert "validation loss at step 12" in call.output()


def test_what_can_never_start_or_cannot_be_known_is_refused_before_any_job(cluster, new_lab):
    lab = new_lab({"resources": RESOURCES})
    cluster.set_partition("MaxTime=60")
    for override, message in {
        "{memory: 1T, time: 5}": "could never start this job",
        "{time: 5, jobs: {evaluate: {partition: shrot}}}": "resources.jobs.evaluate: Slurm could never start",
        "{nodes: 3, time: 61}": "resources.time: the partition allows 60 minutes",
    }.items():
        assert message in lab.finish(cluster.snakemake(lab, "--config", f"resources={override}"), succeeds=False)
    cluster.wrap("sinfo", TIMED_OUT)
    refusal = lab.finish(cluster.snakemake(lab, "--config", "resources={device: auto}"), succeeds=False)
    assert "sinfo does not tell what GPUs there are" in refusal and cluster.jobs() == []


def test_twenty_waiting_runs_share_one_watcher_and_say_why_they_wait(cluster, new_lab):
    lab = new_lab(RUN | {"sweep": {"seed": list(range(20))}, "resources.nodes": 2})
    lab.run(PREPARATION)
    cluster.call("scontrol", "update", "nodename=n[2-4]", "state=drain", "reason=test")  # a reason to wait, no more
    for command in ("squeue", "scontrol", "sinfo", "sacct"):
        cluster.wrap(command, f'echo {command} >>"$wrappers/calls"')
    call = cluster.snakemake(lab)
    says(call, "only 1 nodes of the partition are up")
    wait_until(lambda: len(cluster.jobs()) == 20, "all submissions", pause=0.5)
    calls = cluster.wrappers / "calls"
    before, begun = len(calls.read_text().split()), time.monotonic()
    [first, *_] = cluster.jobs()
    cluster.call("scontrol", "update", f"job={first}", "StartTime=2037-01-02T03:04")
    says(call, f"job {first}: it waits for BeginTime, and Slurm expects to start it at 2037-01-02 03:04")
    wait_until(lambda: len(calls.read_text().split()) >= before + 4, "some rounds")
    assert len(calls.read_text().split()) - before <= 1 + (time.monotonic() - begun) / 3  # 20 a minute
    in_session = subprocess.run(["pgrep", "-s", str(call.pid), "-f", "python"], capture_output=True, text=True)
    assert in_session.stdout.split() == [str(call.pid)]
    assert f"job {first}: it waits for BeginTime" in cluster.samerun(lab, "status")
    os.killpg(call.pid, signal.SIGINT)
    lab.finish(call, succeeds=False)
    assert set(cluster.jobs("%T")) == {"CANCELLED"}


LOOK = """
import sys
from pathlib import Path
from training.launch import jobs
from training.launch.slurm import sbatch
from training.launch.slurm.through_submitit import Script
from training.store.attempts import Job
job = Job(Path("job"))
if sys.argv[1:]:
    sbatch.submit(job, {"launcher": "slurm", "run": "theirs", "token": "t"}, {"hold": True}, Script([]))
print(*jobs.standing(job)[:2])
"""
# Without an accounting daemon there is no second cluster, so this one plays it: only who names it finds its jobs.
OTHER_CLUSTER = """
[[ $* == "show config" ]] && exec "$real" "$@"
[[ $* == *--clusters=far* ]] || { [[ $0 == *squeue ]] && exit 0; echo "Invalid job id specified" >&2; exit 1; }
echo "CLUSTER: far"; for word; do shift; [[ $word == --clusters=* ]] || set -- "$@" "$word"; done
"""


def test_a_job_of_a_colleague_or_on_another_cluster_is_not_taken_for_gone(cluster):
    def look(*words, user="nobody"):
        command = [*cluster.as_user(pwd.getpwnam(user)), sys.executable, "-c", LOOK, *words]
        return subprocess.run(command, cwd=cluster.home, capture_output=True, text=True, check=True).stdout

    cluster.home.chmod(0o755)
    assert look("submit").startswith("queued") and look(user="daemon").startswith("queued it is held")
    cluster.configure("PrivateData=jobs")
    assert look(user="daemon").startswith("unknown Slurm does not show the jobs of user")
    (cluster.home / "job/stop").touch()
    assert look(user="daemon").startswith("cancelled")
    (cluster.home / "job/stop").unlink()

    cluster.variables = {"SLURM_CLUSTERS": "far"}
    cluster.wrap("sbatch", '[[ $SLURM_CLUSTERS == far ]] && echo "$(env -u SLURM_CLUSTERS "$real" "$@");far"; exit')
    cluster.wrap("squeue", OTHER_CLUSTER)
    cluster.wrap("scontrol", OTHER_CLUSTER)
    assert look("submit").startswith("queued")
    cluster.variables = {}
    assert look().startswith("queued it is held")
