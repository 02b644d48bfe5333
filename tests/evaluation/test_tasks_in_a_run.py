"""A benchmark task in the pipeline, against lm-eval on the exported model."""

import json

import pandas as pd
import pytest
import yaml

from tests.support.lab import sentences

pytestmark = pytest.mark.slow


def test_a_local_task_scores_as_in_lm_eval(new_lab, tmp_path):
    lm_eval = pytest.importorskip("lm_eval")
    lab = new_lab({"evaluation.tasks": {"names": ["ending"], "include_path": "tasks"}})
    folder = lab.folder / "tasks"
    folder.mkdir()
    (folder / "rows.jsonl").write_text("\n".join(json.dumps({"text": text[:12]}) for text in sentences(8, seed=4)))
    data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    task = {"task": "ending", "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    task |= {"output_type": "loglikelihood", "doc_to_text": "{{text}}", "doc_to_target": " bread"}
    (folder / "ending.yaml").write_text(yaml.safe_dump(task))
    lab.run_to_results()

    manager = lm_eval.tasks.TaskManager(include_path=str(folder), include_defaults=False)
    options = {"tasks": ["ending"], "task_manager": manager, "device": "cpu", "bootstrap_iters": 0}
    theirs = lm_eval.simple_evaluate("hf", {"pretrained": str(lab.results / "runs/main/model")}, **options)
    ours = {row["metric"]: float(row["value"]) for row in lab.table("evaluations.csv") if row["source"] == "ending"}
    assert ours["perplexity"] == pytest.approx(theirs["results"]["ending"]["perplexity,none"], rel=1e-5)


def test_a_task_that_tells_runs_apart_decides_the_headline(new_lab, tmp_path):
    pytest.importorskip("lm_eval")
    lab = new_lab({"train.steps": 40, "runs": {"idle": {"optimizer.lr": 1e-9}, "learned": {}}})
    lab.set({"evaluation.tasks": {"names": ["order"], "include_path": "tasks"}, "evaluation.rank_by": "order/acc"})
    (folder := lab.folder / "tasks").mkdir()
    texts = (text.split()[:5] for text in sentences(20, seed=4))
    # The wrong choice is backwards and a word shorter, so a model that has learned nothing prefers it.
    rows = [{"start": first, "choices": [" ".join(rest[:0:-1]), " ".join(rest)]} for first, *rest in texts]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    task = {"task": "order", "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    task |= {"output_type": "multiple_choice", "doc_to_text": "start", "doc_to_choice": "choices", "doc_to_target": 1}
    (folder / "order.yaml").write_text(yaml.safe_dump(task))
    lab.run()

    scores = pd.read_csv(lab.results / "summary.csv").set_index("run")["order/acc"]
    assert scores["idle"] == 0 and scores["learned"] == 1
    assert "<b>learned has the highest order/acc: 1.0000" in (lab.results / "report.html").read_text()
