"""`snakemake --profile slurm all` on a real cluster, under everything that a cluster does to a job."""

import os
import signal

import pytest

from tests.store.migrations.release import LATEST, unpack_release, use_files_of
from tests.support.faults import started, stepping
from tests.support.lab import wait_until
from tests.support.prompts import GRPO, all_of, with_prompts
from tests.support.studies import COOLDOWNS, steps_executed, trained_alone
from training.launch.jobs import is_alive
from training.launch.side_jobs import host_bytes
from training.plan.actions import PREPARATION
from training.store.run.inventory import Inventory

pytestmark = pytest.mark.slurm

RUN = {"train.steps": 200, "checkpoint": {"every_steps": 10}}
TWO_NODES = {"resources": {"device": "cpu", "nodes": 2, "partition": "gpu", "cpu_partition": "cpu"}}


def test_the_main_job(cluster, new_lab, faults, monkeypatch):
    """As on GPUs, it is compiled and in bf16. The undisturbed run has one rank, and a compile cache of its own."""
    as_on_gpus = RUN | {"train": {"steps": 200, "precision": "bf16-mixed", "compile": True}}
    lab, alone = new_lab(as_on_gpus | {"resources": {"nodes": 2}, "evaluation.at_start": True}), new_lab(as_on_gpus)
    with monkeypatch.context() as own:
        own.setenv("TORCHINDUCTOR_CACHE_DIR", str(alone.folder.with_name("compiled")))
        alone.run_to_results()
    (lab.folder / "profiles/slurm/site.yaml").write_text("resources: {partition: gpu, setup: [export SITE=ours]}")
    faults.brake()
    call = cluster.snakemake(lab)
    spec = started(lab)
    first = stepping(spec.job)
    ranks = cluster.ranks().values()
    assert len({rank["SLURMD_NODENAME"] for rank in ranks}) == 2
    assert {rank["SITE"] for rank in ranks} == {"ours"}

    config = (lab.folder / "config.yaml").read_text()
    (lab.folder / "config.yaml").write_text("the user: goes on editing")
    wait_until(lambda: (0, "validation") in Inventory(spec).evaluations, "an evaluation")
    assert is_alive(spec.job)
    asked = dict(line.split() for line in cluster.call("squeue", "-h", "-t", "all", "-o", "%k %m").splitlines())
    assert {memory for rule, memory in asked.items() if "evaluate" in rule} == {
        f"{host_bytes('evaluate', spec) >> 30}G"
    }
    cluster.preempt()
    stepping(spec.job, after=first)
    faults.release()
    lab.finish(call)

    (lab.folder / "config.yaml").write_text(config)
    assert lab.outcome() == alone.outcome() and lab.manifest()["backends"]["compile"]
    before, after = lab.manifest()["allocations"]
    assert (before["reason"], after["reason"], before["job_id"]) == ("preempted", "finished", after["job_id"])
    assert after["first_step"] == before["last_step"] + 1
    assert "SITE=ours" not in (lab.results / "report.html").read_text() + str(lab.manifest())
    assert "Nothing to be done" in lab.finish(cluster.snakemake(lab))


def test_a_released_profile_goes_through_a_preemption_under_the_stock_executor(
    cluster, new_lab, faults, undisturbed, tmp_path
):
    lab = new_lab(RUN | TWO_NODES | {"resources.jobs.export": {"memory": "2G", "sbatch": {"mail-type": "NONE"}}})
    use_files_of(unpack_release(LATEST, tmp_path / "release"), lab)
    assert "executor: slurm" in (lab.folder / "profiles/slurm/config.yaml").read_text()
    lab.run(("train_tokenizer",))
    faults.brake()
    call = cluster.snakemake(lab)
    job = started(lab).job
    attempt = stepping(job)
    cluster.preempt()
    stepping(job, after=attempt)
    faults.release()
    assert "validation loss at step 200" in lab.finish(call)
    before, after = lab.manifest()["allocations"]
    assert (before["reason"], after["first_step"]) == ("preempted", before["last_step"] + 1)
    assert lab.outcome() == undisturbed(200) and (lab.results / "report.html").exists()
    asked = {
        comment.split("_")[1]: rest for comment, *rest in map(str.split, cluster.jobs("%k %P %m")) if "_" in comment
    }
    assert (asked["tokenize"], asked["export"]) == (["cpu", "6000M"], ["cpu", "2G"]) and "train" not in asked


def test_every_fault_of_a_cluster(cluster, new_lab, faults, undisturbed):
    lab = new_lab(RUN | TWO_NODES | {"evaluation.inline": True})
    lab.run(PREPARATION)
    faults.brake()
    call = cluster.snakemake(lab)
    job = started(lab).job
    attempt = stepping(job)
    job_id = attempt.note("start")["job_id"]

    cluster.configure("SlurmctldParameters=preempt_send_user_signal")
    cluster.preempt()
    attempt = stepping(job, after=attempt)

    os.killpg(call.pid, signal.SIGKILL)  # from here on the job looks after itself
    os.kill(max(cluster.ranks()), signal.SIGKILL)
    attempt = stepping(job, after=attempt)

    cluster.call("scancel", "--signal=USR2", job_id)  # what Slurm sends before the time limit
    attempt = stepping(job, after=attempt)

    call = cluster.snakemake(lab)
    wait_until(lambda: f"attached to job {job_id}" in call.output(), "Snakemake to attach")
    cluster.call("scontrol", "update", f"nodename={cluster.nodes_of(job_id)[1]}", "state=down", "reason=test")
    attempt = stepping(job, after=attempt)

    os.kill(int((cluster.folder / "pid" / cluster.nodes_of(job_id)[0]).read_text()), signal.SIGKILL)
    attempt = stepping(job, after=attempt)
    wait_until(
        lambda: {rank["SAMERUN_ATTEMPT"] for rank in cluster.ranks().values()} == {str(attempt.folder)}, "orphans"
    )

    cluster.call("scancel", job_id)
    assert "was cancelled" in lab.finish(call, succeeds=False)
    assert cluster.call("squeue", "-h", "-t", "pending,running") == ""

    faults.release()
    lab.finish(cluster.snakemake(lab))
    assert lab.outcome() == undisturbed(200)
    allocations = lab.manifest()["allocations"]
    reasons = [allocation["reason"] for allocation in allocations]
    assert reasons.pop(1) in ("killed", "lost rank")  # by whether Slurm or the other rank notices first
    # A lost node looks like a requeue, unless sinfo still shows it as down when the ranks have saved.
    assert {reasons.pop(2), reasons.pop(2)} <= {"node failure", "interrupted"}
    assert reasons == ["preempted", "time limit", "interrupted", "finished"]
    assert all(allocations[n + 1]["first_step"] == allocations[n]["last_step"] + 1 for n in (0, 2))
    assert not cluster.ranks()


@pytest.mark.slow
def test_five_time_limits_in_a_row_and_ctrl_c(cluster, new_lab, faults, undisturbed):
    lab = new_lab(
        {"train.steps": 200}
        | TWO_NODES
        | {"resources.time": 2, "resources.signal_seconds": 75, "resources.max_restarts": 0}
    )
    lab.run(PREPARATION)
    faults.brake()
    call = cluster.snakemake(lab)
    job, attempt = started(lab).job, None
    while len(job.attempts()) < 6 or attempt != job.attempts()[-1]:
        attempt = stepping(job, after=attempt)
    os.killpg(call.pid, signal.SIGINT)
    assert "saved and stopped" in lab.finish(call, succeeds=False)
    assert not is_alive(job)
    faults.release()
    lab.set({"resources.time": 60})
    lab.finish(cluster.snakemake(lab))
    assert lab.outcome() == undisturbed(200)
    assert [allocation["reason"] for allocation in lab.manifest()["allocations"]][:5] == ["time limit"] * 5


@pytest.mark.slow
def test_cooldowns_share_their_trunk(cluster, new_lab):
    lab = new_lab(COOLDOWNS | {"evaluation.inline": True})
    lab.finish(cluster.snakemake(lab))
    assert steps_executed(lab) == 440
    for steps in (100, 200, 400):
        assert lab.outcome(f"steps={steps}") == trained_alone(new_lab, steps)


def test_a_failed_node_repeats_exactly_the_steps_since_the_last_checkpoint(cluster, new_lab, faults, undisturbed):
    lab = new_lab(RUN | TWO_NODES | {"evaluation.inline": True})
    lab.run(PREPARATION)
    faults.brake()
    call = cluster.snakemake(lab)
    spec = started(lab)
    attempt = stepping(spec.job)
    wait_until(
        lambda: spec.trajectory.resume_step() and attempt.note("progress")["step"] % 10 in (2, 3, 4, 5), "a save"
    )
    node = cluster.nodes_of(attempt.note("start")["job_id"])[1]
    saved = spec.trajectory.resume_step()
    for pid in [pid for pid, rank in cluster.ranks().items() if rank["SLURMD_NODENAME"] == node]:
        os.kill(pid, signal.SIGKILL)  # a dead node gives no notice, and saves nothing
    cluster.call("scontrol", "update", f"nodename={node}", "state=down", "reason=test")
    faults.release()
    lab.finish(call)
    before, after = lab.manifest()["allocations"]
    assert (after["first_step"], saved % 10) == (saved + 1, 0) and saved < before["last_step"] < saved + 10
    assert lab.outcome() == undisturbed(200)


def test_grpo_is_preempted_while_it_samples(cluster, new_lab, rewarded_lab):
    lab = with_prompts(new_lab(GRPO | TWO_NODES))
    (lab.folder / "hold").touch()
    call = cluster.snakemake(lab)
    job = started(lab).job
    wait_until((lab.folder / "reached").exists, "the sixth step")
    cluster.preempt()
    wait_until(lambda: job.attempts()[0].note("ending"), "the job to end")
    (lab.folder / "hold").unlink()
    lab.finish(call)
    assert all_of(lab) == all_of(rewarded_lab)
    spans = [(each["reason"], each["first_step"], each["last_step"]) for each in lab.manifest()["allocations"]]
    assert spans == [("preempted", 1, 5), ("finished", 6, 8)]
