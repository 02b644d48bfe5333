"""Files that a purge of scratch or a bad disk takes away are put back, computed again, or named."""

import shutil

import pytest

from training.errors import UserError
from training.plan.actions import PREPARATION
from training.store.experiments import Registration
from training.store.own import registrations


def purge(lab):
    """An export's weights, a table of each kind, an evaluation without weights, and the plan."""
    run = lab.stored()
    saved, key = run.chain.own, run.spec.evaluation_keys["validation"]
    for file in (run.export / "model.safetensors", saved[4].folder / "metrics.csv", saved[8].result(key)):
        file.unlink()
    (saved[8].folder / "norms.csv").write_text("step,parameter\n")
    shutil.rmtree(lab.store / "plans")


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.slow
def test_what_the_results_still_hold_is_put_back(finished_lab, capsys):
    lab, before = finished_lab, finished_lab.everything()
    purge(lab)
    assert lab.samerun("status") == 0 and "finished" in capsys.readouterr().out
    assert "put lost files of 1 run(s) back" in lab.snakemake("-n")
    assert "4 lost file(s) of the store were put back" in lab.snakemake()
    assert (lab.everything(), lab.attempts(), lab.manifest()["warnings"]) == (before, 1, [])
    assert lab.samerun("check", "--deep") == 0 and not lab.stale()

    (lab.results / "runs/main/model/model.safetensors").unlink()  # and the other way round
    lab.run_to_results()
    assert lab.everything() == before


@pytest.mark.slow
def test_without_a_copy_it_is_named_and_then_trained_again(finished_lab, capsys):
    lab, before = finished_lab, finished_lab.everything()
    purge(lab)
    (lab.stored().chain.own[8].folder / "record.json").unlink()
    shutil.rmtree(lab.results / "runs")
    lab.set({"checkpoint.restore_hours": 0})
    lab.run()
    said, warnings = capsys.readouterr().err, " ".join(lab.manifest()["warnings"])
    for loss in ("metrics of steps 1 to 4 are lost", "records of steps 8 are lost", "evaluations of steps 8 are lost"):
        assert loss in said and loss in warnings and loss in (lab.results / "report.html").read_text()
    assert "set checkpoint.restore_hours above" in said
    assert (lab.results / "runs/main/model/model.safetensors").read_bytes() == before[0][1]
    assert lab.samerun("check") == 1 and "metrics of steps 1 to 4" in capsys.readouterr().out

    lab.set({"checkpoint.restore_hours": 1, "resources.devices_per_node": 2})
    lab.run()
    assert (lab.outcome(), lab.table("evaluations.csv"), lab.manifest()["warnings"]) == (*before[:2], [])
    assert len(lab.table("norms.csv")) == len(before[2])
    assert lab.samerun("check", "--deep") == 0 and not lab.stale()


def test_a_deep_check_finds_other_content_and_the_next_call_mends_it(finished_lab, capsys):
    lab, before = finished_lab, finished_lab.everything()
    run = lab.stored()
    tokens = next(lab.store.glob("tokens/*/*/0.bin"))
    content = tokens.read_bytes()
    for file in (tokens, run.export / "model.safetensors", run.final.folder / "weights/__0_0.distcp"):
        flip_a_bit(file)
    assert lab.samerun("check") == 0
    assert lab.samerun("check", "--deep") == 1
    said = capsys.readouterr().out
    assert "0.bin missing or damaged" in said and "__0_0.distcp" in said and "The last checkpoint is gone" in said
    lab.run_to_results()
    assert (tokens.read_bytes(), lab.everything(), lab.attempts()) == (content, before, 1)


@pytest.mark.slow
def test_no_single_lost_or_emptied_file_goes_unseen_or_ends_in_a_traceback(finished_lab, capsys):
    lab = finished_lab
    lab.run()
    assert lab.samerun("gc", "--delete") == 0
    files = [file for file in sorted(lab.store.rglob("*")) if file.is_file() and "/code/" not in str(file)]
    needed = ("/tokens/", "/tokenizers/", "/checks/", "/steps-", "/validation-", "/export-")
    assert len(files) > 50
    for file in files:
        content = file.read_bytes()
        for damage in (file.unlink, lambda file=file: file.write_bytes(b"")):
            damage()
            assert lab.samerun("status") == 0, file
            is_tensors = file.parent.name in ("weights", "optimizer")  # only a job or a check reads those
            is_needed = content and not is_tensors and any(part in str(file.relative_to(lab.folder)) for part in needed)
            assert lab.stale() or not is_needed, file
        file.write_bytes(content)
    capsys.readouterr()


def test_a_damaged_registration_stops_gc(finished_lab):
    [file] = registrations(finished_lab.store)
    assert Registration.read(file).results == finished_lab.results
    file.write_text("{")
    assert "is damaged" in finished_lab.samerun("gc", "--delete")
    assert finished_lab.samerun("check") == 1
    finished_lab.run(())
    assert finished_lab.samerun("gc", "--delete") == 0 and finished_lab.kept() == {12: True}


def test_the_best_step_is_exported_also_if_it_is_asked_for_afterwards(new_lab):
    lab = new_lab({"optimizer.lr": 0.7, "evaluation.every_steps": 2, "evaluation.inline": True})
    lab.run_to_results()
    losses = {int(row["step"]): float(row["value"]) for row in lab.table("evaluations.csv") if row["metric"] == "loss"}
    best, metrics = min(losses, key=losses.get), lab.table("metrics.csv")
    assert best not in lab.kept()

    lab.set({"export": {"which": "best"}, "checkpoint": {"restore_hours": 0}})
    with pytest.raises(UserError, match=f"the weights of step {best}, which is to be exported, are not kept"):
        lab.run_to_results()
    lab.set({"checkpoint": {}})
    lab.run_to_results()
    assert (lab.manifest()["exported_step"], lab.table("metrics.csv")) == (best, metrics)
    digest = lab.manifest()["weights_digest"]
    lab.set({"export": {}, "train.steps": best})
    lab.run_to_results()
    assert lab.manifest()["weights_digest"] == digest


def test_a_deep_check_reads_the_verdicts_of_curation(new_lab, capsys):
    lab = new_lab({"data.dedup": "exact"})
    lab.run([stage for stage in PREPARATION if stage != "check"])
    assert lab.samerun("check", "--deep") == 0
    file = max(lab.store.glob("curation/*/*/[!.]*"), key=lambda file: file.stat().st_size)
    flip_a_bit(file)
    assert lab.samerun("check", "--deep") == 1
    assert f"{file.parent.relative_to(lab.store)}: {file.name} missing or damaged" in capsys.readouterr().out
