"""Jobs in a container: for real under Apptainer, and under Pyxis by what srun is given."""

import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.faults import started, stepping
from tests.support.lab import REPOSITORY
from training.launch.slurm import containers, own_job
from training.plan.plan import Planner

SYSTEM = ("usr", "bin", "sbin", "lib", "lib64")


def sandbox(folder):
    """An image that is nearly empty, and borrows this machine's system and Python through mounts."""
    for name in ("etc", "proc", "sys", "dev", "tmp", "var/tmp", "usr"):
        (folder / name).mkdir(parents=True)
    for name in ("passwd", "group", "hosts", "resolv.conf", "localtime"):
        (folder / "etc" / name).touch()
    for name in SYSTEM:
        if Path("/", name).is_symlink():
            (folder / name).symlink_to(Path("/", name).readlink())
    borrowed = [path for name in SYSTEM if (path := Path("/", name)).is_dir() and not path.is_symlink()]
    return [*map(str, borrowed), sys.base_prefix, sys.prefix]


@pytest.mark.slurm
def test_the_default_experiment_in_apptainer_through_a_preemption(cluster, new_lab, faults, tmp_path):
    if not shutil.which("apptainer"):
        (pytest.fail if os.environ.get("REQUIRE_APPTAINER") else pytest.skip)("there is no apptainer on PATH")
    lab, plain = new_lab(), new_lab()
    for each in (lab, plain):
        each.settings.values = yaml.safe_load((REPOSITORY / "config.yaml").read_text())
        each.set({"train.steps": 50, "evaluation.at_start": False})
        each.set({"resources": {"device": "cpu", "devices_per_node": 2}})  # the image's torch is built for CPUs
    mounts = [*sandbox(tmp_path / "image"), str(faults.folder), str(REPOSITORY / "tests")]
    container = {"image": str(tmp_path / "image"), "python": sys.executable, "mounts": mounts}
    lab.set({"resources.partition": "gpu", "resources.container": container | {"options": ["--no-privs"]}})
    faults.brake()
    call = cluster.snakemake(lab)
    job = started(lab).job
    attempt = stepping(job)
    inside = [pid for pid, rank in cluster.ranks().items() if "APPTAINER_CONTAINER" in rank]
    assert len(inside) >= 2 and not any(Path(f"/proc/{pid}/root/etc/debian_version").exists() for pid in inside)
    cluster.preempt()
    stepping(job, after=attempt)
    faults.release()
    lab.finish(call)
    before, after = lab.manifest()["allocations"]
    assert (before["reason"], after["first_step"]) == ("preempted", before["last_step"] + 1)
    assert "--no-privs" not in str(lab.manifest())  # options may hold a secret
    plain.run_to_results()
    assert lab.outcome() == plain.outcome()


def test_pyxis_gets_the_image_and_every_folder_that_jobs_need(new_lab, tmp_path, monkeypatch):
    container = {"image": "nvcr.io#nvidia/pytorch:26.02-py3", "runtime": "pyxis", "mounts": ["/data:/in:ro", "/opt"]}
    lab = new_lab({"resources.container": container | {"options": ["--no-container-mount-home"]}})
    (tmp_path / "corpus").mkdir()
    (lab.folder / "train.jsonl").rename(tmp_path / "corpus/train.jsonl")
    (lab.folder / "train.jsonl").symlink_to(tmp_path / "corpus/train.jsonl")
    (tmp_path / "scratch").mkdir()
    lab.store.symlink_to(tmp_path / "scratch")
    lab.run(())
    monkeypatch.chdir(lab.folder)
    planner = Planner(lab.planner().experiment, "slurm")
    plan = planner.plan()
    planner.freeze(plan, "host-python")
    tokenize = next(action for action in plan.actions if action.stage == "tokenize")
    [spec] = plan.specs
    private = Path(
        shlex.split(planner.frozen(tokenize).script.read_text().splitlines()[-1])[2]
    )  # options may hold a secret
    side = shlex.split(private.read_text())[1:]
    training = own_job.srun_python(spec.settings.resources, containers.for_run(spec), 1, spec.code)
    for words, folders in ((side, ["corpus", "lab 0", "scratch"]), (training, ["lab 0", "scratch"])):
        mounts = ",".join(f"{tmp_path / name}:{tmp_path / name}" for name in folders)
        assert words[0] == "srun" and "host-python" not in words
        assert words[words.index("sh") - 4 : words.index("sh")] == [
            "--container-image=nvcr.io#nvidia/pytorch:26.02-py3",
            f"--container-mounts={mounts},/data:/in:ro,/opt:/opt",
            f"--container-workdir={lab.folder}",
            "--no-container-mount-home",
        ]
