"""A benchmark task in the pipeline, against lm-eval on the exported model."""

import json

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
