"""Any step on demand, and questions that are asked after a run has finished."""

import io
import json

import pytest
import torch
import yaml
from safetensors.torch import load_file

import samerun
from tests.support.lab import Lab, make_costly, sentences, write_documents
from training.evaluation.scores import checkpoint, loss
from training.store.files import read_json, write_json

pytestmark = pytest.mark.slow

LATER = {"data.sources.extra": {"path": "extra.jsonl"}, "data.validation": ["held", "extra"]}
PROBES = """
def mean(model, batch):
    return model(batch.input_ids).logits.mean()

def extremes(model, batch):
    logits = model(batch.input_ids).logits
    return {"low": logits.min(), "high": logits.max()}

def broken(model, batch):
    raise ValueError("not yet")
"""


@pytest.fixture
def with_every_step(copied_lab):
    return copied_lab("every step", {"checkpoint.keep_every_steps": 1, "evaluation.at_start": True}, Lab.run_to_results)


def replayed_steps(lab):
    """Of each replay, in order: the step that it began from, and its last."""
    attempts = sorted(
        lab.store.glob("runs/*/*/jobs/*-again-*/attempts/*"), key=lambda each: (each / "start.json").stat().st_mtime
    )
    return [(read_json(each / "setup.json")["step"], read_json(each / "progress.json")["step"]) for each in attempts]


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_step_that_was_not_kept_equals_that_of_a_run_which_kept_it(finished_lab, with_every_step, capsys):
    lab = finished_lab
    lab.set({"resources.devices_per_node": 2})
    assert lab.samerun("plan", "--step", "7") == 0
    assert "step 7 takes a replay of steps 1 to 7" in capsys.readouterr().out
    for each in (lab, with_every_step):
        assert each.samerun("export", "--step", "7", "-o", "seven") == 0
    assert (lab.folder / "seven/model.safetensors").read_bytes() == (
        with_every_step.folder / "seven/model.safetensors"
    ).read_bytes()

    ours, theirs = (samerun.load(each.folder / "config.yaml") for each in (lab, with_every_step))
    for step in (7, 10):
        torch.testing.assert_close(
            ours.model(step=step).state_dict(), theirs.model(step=step).state_dict(), rtol=0, atol=0
        )
    assert replayed_steps(lab) == [(0, 7), (7, 10)] and lab.kept() == {10: True, 12: True}
    assert lab.stale() == [] and lab.samerun("check") == 0

    assert lab.samerun("export", "--step", "0", "-o", "zero") == 0
    first = theirs.model(step=1).state_dict()  # the warm-up begins at a rate of 0
    torch.testing.assert_close(load_file(lab.folder / "zero/model.safetensors"), first, rtol=0, atol=0)


def test_above_the_budget_it_asks_first(finished_lab, monkeypatch):
    lab, export = finished_lab, ("export", "--step", "2", "-o", "two")
    make_costly(lab, 12)
    assert "about 2 device-hours. To allow that, set checkpoint.restore_hours above 2" in lab.samerun(*export)
    for answer in ("\n", "y\n"):
        assert replayed_steps(lab) == []
        monkeypatch.setattr("sys.stdin", terminal := io.StringIO(answer))
        terminal.isatty = lambda: True
        assert (lab.samerun(*export) == 0) == (answer == "y\n")

    lab.set({"evaluation.every_steps": 1})
    assert "set checkpoint.restore_hours above 11" in "".join(lab.run_to_results().notices)
    assert replayed_steps(lab) == [(0, 2)]


def test_what_cannot_be_replayed_is_refused_and_nothing_changes(finished_lab, new_lab):
    lab, rough = finished_lab, new_lab({"train.determinism": "repeatable"})
    rough.run_to_results()
    before = files_of(lab.store) | files_of(rough.store)
    export = ("export", "-o", "out", "--step")
    for step in ("13", "-1"):
        assert f"there is no step {step}; it has steps 0 to 12" in lab.samerun(*export, step)
    assert "only an `exact` run can be replayed. The kept steps are 12" in rough.samerun(*export, "5")
    on_gpu = ("--config", "resources={device: cuda}")
    assert "trained on cpu, and resources.device is cuda" in lab.samerun(*export, "5", *on_gpu)
    assert files_of(lab.store) | files_of(rough.store) == before

    [setup] = lab.store.glob("runs/*/*/jobs/*/attempts/*/setup.json")
    write_json(setup, read_json(setup) | {"hardware": {"device": "cpu", "name": "Another Processor"}})
    assert "another platform (hardware: Another Processor against" in lab.samerun(*export, "5")
    assert lab.kept() == {12: True} and not (lab.folder / "out").exists()

    lab.set({"evaluation.every_steps": 2})  # the workflow goes on without those steps, and does not try again
    lab.run_to_results()
    assert not [action for action in lab.stale() if action.stage == "train"]
    lab.set({"on_platform_change": "continue"})
    lab.run_to_results()
    assert lab.manifest()["incomplete_evaluations"] == []


def test_a_source_and_more_steps_give_the_curves_of_a_run_that_had_them(new_lab, monkeypatch):
    common = {"train.ema": 0.9, "evaluation.every_steps": 4, "checkpoint.every_steps": 5}
    later = LATER | {"evaluation.every_steps": 2, "evaluation.at_start": True}
    lab, foresighted = new_lab(common), new_lab(common | later)
    for each in (lab, foresighted):
        write_documents(each.folder / "extra.jsonl", 20, seed=3)
        each.run_to_results()
    measured, metrics = [], loss._metrics
    monkeypatch.setattr(loss, "_metrics", lambda *arguments: measured.append(1) or metrics(*arguments))
    lab.set(later)
    lab.run_to_results()
    assert lab.table("evaluations.csv") == foresighted.table("evaluations.csv")
    assert len(measured) == 2 * (7 + 4)  # of the weights and their average: the new source, and the old at new steps
    assert replayed_steps(lab) == [(0, 8)] and lab.outcome() == foresighted.outcome()
    assert not [action for action in lab.stale() if action.stage not in ("plots", "report")]
    assert lab.kept() == foresighted.kept()
    for _ in range(2):  # the second plan no longer names the replay
        assert lab.samerun("gc", "--delete") == 0
        lab.run_to_results()
    assert lab.table("evaluations.csv") == foresighted.table("evaluations.csv")


def test_snakemake_trains_on_and_fills_in_for_runs_that_share_their_steps(new_lab):
    runs = {"runs": {"main": {}, "short": {"train.steps": 9}}, "evaluation.every_steps": 3}
    lab, foresighted = new_lab(runs), new_lab(runs | LATER | {"train.steps": 15, "export.which": "best"})
    for each in (lab, foresighted):
        write_documents(each.folder / "extra.jsonl", 20, seed=3)
        each.run_to_results()
    lab.set(LATER | {"train.steps": 15, "export.which": "best"})
    lab.snakemake()
    assert [lab.everything(run) for run in runs["runs"]] == [foresighted.everything(run) for run in runs["runs"]]
    assert replayed_steps(lab) == [(0, 6)] and lab.stale() == []


def test_a_probe_gets_its_whole_curve(new_lab):
    probes = {
        "extremes": {"function": "probes.py:extremes", "every_steps": 3},
        "mean": {"function": "probes.py:mean", "every_steps": 2},
        "broken": {"function": "probes.py:broken", "every_steps": 1},
    }
    lab = new_lab({"monitor.probes": {"mean": probes["mean"] | {"every_steps": 4}}})
    foresighted = new_lab({"monitor.probes": probes})
    for each in (lab, foresighted):
        (each.folder / "probes.py").write_text(PROBES)
        each.run_to_results()
    lab.set({"monitor.probes": probes})
    for each in (lab, lab, foresighted):
        each.run_to_results()
    assert lab.table("probes.csv") == foresighted.table("probes.csv") and len(lab.table("probes.csv")) == 2 * 4 + 6
    assert (replayed_steps(lab), replayed_steps(foresighted)) == ([(0, 12)], [])


def test_a_task_gets_its_whole_curve_and_the_other_is_not_scored_again(new_lab, tmp_path, monkeypatch):
    pytest.importorskip("lm_eval")
    folder = tmp_path / "tasks"
    folder.mkdir()
    (folder / "rows.jsonl").write_text("\n".join(json.dumps({"text": text[:12]}) for text in sentences(8, seed=4)))
    data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    for name in ("bread", "rivers"):
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        task |= {"output_type": "loglikelihood", "doc_to_text": "{{text}}", "doc_to_target": f" {name}"}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(task))

    def with_tasks(*names):
        return {"evaluation.every_steps": 6, "evaluation.tasks": {"names": list(names), "include_path": str(folder)}}

    lab, foresighted = new_lab(with_tasks("rivers")), new_lab(with_tasks("bread", "rivers"))
    lab.run_to_results()
    foresighted.run_to_results()
    scored, score = [], checkpoint.score_tasks
    monkeypatch.setattr(checkpoint, "score_tasks", lambda *a, **k: scored.extend(a[2].names) or score(*a, **k))
    lab.set(with_tasks("bread", "rivers"))
    lab.run_to_results()
    assert lab.table("evaluations.csv") == foresighted.table("evaluations.csv") and scored == ["bread"] * 2
