"""Upgrades, and a user's own edits of the code that decides bits."""

import json
import shutil

import pytest

from tests.support.lab import make_costly
from training.errors import UserError
from training.plan.numerics import LOCK_FILE, lock_for

RESULTS = {"publish", "plots", "report"}


def stages(lab):
    return {action.stage for action in lab.stale()}


def test_an_upgrade_with_edits_everywhere_redoes_nothing(finished_lab, edit_source):
    for name in (
        "data/tokenizing/writer",
        "data/batches/order",
        "engine/engine",
        "evaluation/scores/loss",
        "evaluation/export/folder",
    ):
        source = edit_source(f"training/{name}.py")
    assert {"tokenize", "train", "evaluate", "export"} <= stages(finished_lab)
    source[LOCK_FILE] = json.dumps(lock_for(source)).encode()  # which is what makes an edit a release
    assert stages(finished_lab) <= RESULTS


@pytest.mark.slow
def test_evaluations_that_cannot_be_redone_stay_and_are_marked(finished_lab, edit_source):
    lab, before = finished_lab, finished_lab.everything()
    for _ in range(2):
        first_code = lab.manifest()["earlier_evaluations"][:1] or [lab.manifest()["fingerprints"]["code"]]
        edit_source("training/evaluation/scores/loss.py")
        assert stages(lab) == {"evaluate", *RESULTS}
        lab.run()
        code = first_code[0].get("code") or first_code[0]["evaluate"]
        assert lab.everything() == before and not lab.stale()
        assert lab.manifest()["earlier_evaluations"] == [
            {"step": n, "split": "validation", "code": code} for n in (4, 8)
        ]
        assert f"steps 4, 8 were made by earlier code ({code})" in (lab.results / "report.html").read_text()


@pytest.mark.slow
def test_an_edit_is_not_adopted_silently_and_a_replay_tells_whether_it_matters(finished_lab, edit_source, capsys):
    lab = finished_lab
    make_costly(lab, hours=2)
    edit_source("training/engine/loop/tensors.py")
    with pytest.raises(
        UserError, match=r"\(training/engine/loop/tensors.py\), and 2.0 device-hours .* `samerun verify`"
    ):
        lab.stale()
    assert lab.samerun("verify") == 0 and "give the same bits" in capsys.readouterr().out
    edit_source("training/engine/loop/schedule.py", ".shape](step - 1,", ".shape](step,")
    assert lab.samerun("verify") == 1 and "first difference is at step 1" in capsys.readouterr().out


@pytest.mark.slow
def test_keep_holds_for_each_run_of_a_sweep_until_retrain(finished_lab, edit_source):
    lab, stored = finished_lab, finished_lab.spec().trajectory.lineage
    edit_source("training/engine/norms.py")
    # `short` parts from `main` before its first checkpoint, and saves on the way that the two share.
    short = {"train.steps": 3, "checkpoint.every_steps": 1}
    lab.set({"runs": {"main": {}, "short": short, "other": {"optimizer.lr": 0.02}}, "on_code_change": "keep"})
    lab.run(("check", "train"))

    def kept_runs():
        return [name for name in ("main", "short", "other") if lab.spec(name).trajectory.lineage == stored]

    assert kept_runs() == ["main"] and "train" not in stages(lab)
    lab.set({"on_code_change": "protect"})
    lab.run(())
    assert kept_runs() == ["main"] and "train" not in stages(lab)
    lab.set({"on_code_change": "retrain"})
    assert kept_runs() == [] and {action.spec.name for action in lab.stale() if action.stage == "train"} == {"main"}


def test_a_kept_run_stays_on_its_own_tokens(finished_lab, edit_source):
    lab, tokens = finished_lab, finished_lab.spec().data
    edit_source("training/data/tokenizing/tokenize.py", "lengths.cumsum(), self.pipeline.eos", "lengths.cumsum(), 5")
    lab.set({"on_code_change": "keep", "train.steps": 16})
    assert lab.spec().data == tokens and "tokenize" not in stages(lab)
    shutil.rmtree(tokens.sources["text"].entries[0])
    with pytest.raises(UserError, match="kept after an edit of the tokenizing code, and its tokens are no longer"):
        lab.stale()
