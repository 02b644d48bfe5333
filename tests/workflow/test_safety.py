"""With default settings, no command loses a user's file or passes on what is private."""

import shutil
import subprocess
import tarfile

import numpy as np
import pytest

from tests.engine.tiny import write_pretrained, write_tokenizer
from tests.support.faults import stepping
from tests.support.lab import wait_until
from training.errors import UserError
from training.launch.actions import FrozenAction
from training.launch.jobs import is_alive

HEX = "0123456789abcdef0123"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_store_in_a_folder_with_the_users_own_files_leaves_them_as_they_are(new_lab):
    lab = new_lab({"store": "scratch", "train.steps": 1})
    names = ["code/app/main.py", "runs/may/first/log.txt", "downloads/web/2025/a.txt", "plans/next/notes.md"]
    names += ["experiments/idea.json", "tokens/a/b.partial/x", f"code/{HEX}/x.py", f"runs/{HEX}/{HEX[:10]}/x.txt"]
    for name in names:
        (lab.store / name).parent.mkdir(parents=True, exist_ok=True)
        (lab.store / name).write_text("mine")
    before = contents(lab.store)
    lab.run_to_results()
    lineage = lab.spec().trajectory.lineage
    lab.set({"seed": 8})
    lab.run(())
    assert lab.samerun("gc", "--delete") == 0 and not lineage.exists()
    assert {
        path: content
        for folder in {path.parent for path in before}
        for path, content in contents(folder).items()
        if folder.name != "experiments" or path in before
    } == before


@pytest.mark.parametrize("change", [{}, {"seed": 8}])
def test_a_run_that_has_not_ended_never_replaces_one_that_has(finished_lab, capsys, change):
    lab, before = finished_lab, contents(finished_lab.results / "runs")
    shutil.rmtree(lab.store)
    lab.set(change)
    assert lab.samerun("prepare") == lab.samerun("report") == 0
    assert contents(lab.results / "runs") == before and "in-progress/report.html" in capsys.readouterr().out


def test_the_last_copy_of_a_model_is_kept_when_its_run_is_taken_out(finished_lab):
    lab, model = finished_lab, finished_lab.outcome()[1]
    shutil.rmtree(lab.store)
    lab.set({"runs": {"other": {"train.steps": 1}}})
    lab.run_to_results()
    assert [file.read_bytes() for file in lab.results.glob("earlier/main-*/model/model.safetensors")] == [model]


def test_a_lost_note_of_formats_never_gives_the_run_of_another_format(new_lab):
    lab = new_lab({"data.sources.text.path": "train.*"})
    lab.run(())
    as_json = lab.spec().trajectory.lineage
    (lab.folder / "train.jsonl").rename(lab.folder / "train.txt")
    lab.run(())
    as_text = lab.spec().trajectory.lineage
    shutil.rmtree(lab.store / "readings")
    assert lab.spec().trajectory.lineage == as_text != as_json


def test_no_output_is_written_over_a_users_files(finished_lab):
    lab = finished_lab
    (lab.folder / "paper").mkdir()
    (lab.folder / "paper/summary.csv").write_text("mine")
    shutil.copytree(lab.results, lab.folder / "results/twin", symlinks=True)
    before = (lab.folder / "train.jsonl").read_bytes()
    for place in ("train.jsonl", "paper"):
        for command in (["bundle"], ["export"], ["report", "tiny", "twin"]):
            assert place in lab.samerun(*command, "-o", place)
    assert (lab.folder / "train.jsonl").read_bytes() == before and list(contents(lab.folder / "paper").values()) == [
        b"mine"
    ]
    assert lab.samerun("bundle", "-o", "new.tgz") == lab.samerun("bundle", "-o", "new.tgz") == 0


def test_nothing_private_reaches_the_results_and_no_token_the_store(finished_lab):
    lab, site = finished_lab, {key: f"CONFIDENTIAL{key}" for key in ("account", "partition", "qos", "constraint")}
    site |= {"sbatch": {"mail-user": "CONFIDENTIAL@lab"}, "jobs": {"export": {"account": "CONFIDENTIAL"}}}
    site |= {
        "setup": ["export HF_TOKEN=SECRET"],
        "container": {"image": "CONFIDENTIAL.sif", "options": ["--env=A=SECRET"]},
    }
    lab.set({f"resources.{key}": value for key, value in site.items()} | {"evaluation.samples": 8})
    lab.set({"tracking.wandb": {"entity": "CONFIDENTIAL", "mode": "disabled"}})
    lab.run()
    assert lab.samerun("bundle") == 0
    with tarfile.open(lab.results / "bundle.tar.gz") as archive:
        archive.extractall(lab.results / "unpacked", filter="data")
        assert {member.uname for member in archive} == {""}
    passed_on = {path: text for path, text in contents(lab.results).items() if path.suffix != ".py"}
    assert [path for path, text in passed_on.items() if b"CONFIDENTIAL" in text or b"=SECRET" in text] == []
    assert [path for path, text in contents(lab.store).items() if b"=SECRET" in text] == []
    assert {path.stat().st_mode & 0o077 for path in lab.folder.glob(".samerun/[!.]*")} == {0}


@pytest.mark.slow
def test_nothing_is_stored_of_a_token_file_that_is_overwritten_during_training(new_lab, faults):
    source = {"path": "ids.npy", "format": "tokens"}
    lab = new_lab({"tokenizer": {"pretrained": "words"}, "data": {"sequence_length": 16, "sources": {"ids": source}}})
    write_tokenizer(lab.folder / "words")
    np.save(lab.folder / "ids.npy", np.arange(4000, dtype=np.uint16) % 101)
    faults.brake()
    spec = lab.start_job()
    stepping(spec.job)
    with (lab.folder / "ids.npy").open("r+b") as file:
        file.seek(500)
        file.write(bytes(1000))
    faults.release()
    wait_until(lambda: not is_alive(spec.job), "the job to end")
    assert "ids.npy changed after it was hashed" in spec.job.failure.read_text() and not spec.trajectory.head()


@pytest.mark.parametrize(("stage", "name"), [("check", "model.safetensors"), ("tokenize", "tokenizer.json")])
def test_nothing_is_stored_of_a_base_that_is_overwritten_after_the_plan(new_lab, monkeypatch, stage, name):
    lab, real = new_lab({"tokenizer": None, "model": {"pretrained": "base"}}), FrozenAction.carry_out
    write_pretrained(lab.folder / "base", "llama")
    write_tokenizer(lab.folder / "base")

    def carry_out(action):
        if action.stage == stage:
            (lab.folder / "base" / name).write_bytes((lab.folder / "base" / name).read_bytes())
        real(action)

    monkeypatch.setattr(FrozenAction, "carry_out", carry_out)
    with pytest.raises(UserError, match=f"{name} changed after it was hashed"):
        lab.run_to_results()
    assert not list(lab.store.glob("checks/*/[!.]*" if stage == "check" else "tokens/*/[!.]*"))


@pytest.mark.slow
def test_a_full_disk_is_named_without_a_traceback_wherever_it_strikes(new_lab, faults, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")

    def fill():
        subprocess.run(["dd", "if=/dev/zero", f"of={disk}/ballast", "bs=4k"], capture_output=True)

    try:
        lab = new_lab({"store": str(disk / "store"), "train.steps": 30})
        lab.run(())
        fill()
        assert "disk full" in lab.snakemake(succeeds=False) and "disk full" in lab.samerun("prepare")
        (disk / "ballast").unlink()
        faults.brake()
        call = lab.start_snakemake()
        wait_until(lambda: list(lab.store.glob("runs/*/*/jobs/*/attempts/*/progress.json")), "a step")
        fill()
        faults.release()
        assert "disk full" in lab.finish(call, succeeds=False)
        (disk / "ballast").unlink()
        lab.run_to_results()
        assert [each["reason"] for each in lab.manifest()["allocations"]] == ["disk full", "finished"]
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
