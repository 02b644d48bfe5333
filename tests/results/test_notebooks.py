"""`samerun export` and `import samerun`, against the result files and plain transformers."""

import contextlib
import json
import subprocess
import sys

import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM

import samerun
from tests.support.lab import REPOSITORY

TWO_RUNS = {"checkpoint": {"keep_every_steps": 4}, "train.steps": 8, "runs": {"1": {}, "null": {"train.steps": 4}}}


@pytest.fixture
def lab(copied_lab):
    """The short run is the long one's first half, so that its model is what step 4 has to be."""
    return copied_lab("notebook lab", TWO_RUNS, lambda lab: lab.run_to_results())


@pytest.mark.slow
def test_a_middle_step_is_exported_as_the_model_of_a_run_that_ends_there(lab):
    assert lab.samerun("export", "--step", "4", "1", "-o", "models/half") == 0
    theirs, ours = lab.results / "runs/null/model", lab.folder / "models/half"
    assert {file.name: file.read_bytes() for file in ours.iterdir()} == {
        file.name: file.read_bytes() for file in theirs.glob("[!.]*")
    }

    refusals = {
        "there is no step 9; it has steps 0 to 8": ["--step", "9", "1", "-o", "new"],
        "name the run; there are 1  null": ["--step", "4", "-o", "new"],
        "train.ema is not set": ["1", "--ema", "-o", "new"],
        "trains no adapter": ["1", "--merge-adapter", "-o", "new"],
        "models/half exists already": ["1", "-o", "models/half"],
        "train.jsonl/model: Not a directory": ["1", "-o", "train.jsonl/model"],
    }
    for message, words in refusals.items():
        assert message in lab.samerun("export", *words)
    assert not (lab.folder / "new").exists()
    assert json.loads((ours / "samerun.json").read_text())["step"] == 4


def test_tables_are_the_result_files(lab):
    study = samerun.load(lab.folder / "config.yaml")
    assert study.runs[["run", "state", "steps"]].values.tolist() == [["1", "finished", 8], ["null", "finished", 4]]
    for name, column in {"metrics": "loss", "evaluations": "value"}.items():
        rows = [
            [run, int(row["step"]), float(row[column])]
            for run in ("1", "null")
            for row in lab.table(f"{name}.csv", run)
        ]
        assert getattr(study, name)[["run", "step", column]].values.tolist() == rows
        pd.testing.assert_frame_equal(getattr(study, name), samerun.Results(lab.results).table(name))
    with pytest.raises(samerun.UserError, match="no run has a table norms; there are evaluations, items, metrics"):
        study.table("norms")
    with contextlib.chdir(lab.folder):
        untrained = samerun.load(config={"seed": 8})
    assert list(untrained.runs.state) == ["pending", "pending"]
    assert untrained.metrics.empty and "loss" in untrained.metrics


def test_a_model_and_the_next_batch_give_the_next_loss(lab):
    study = samerun.load(lab.folder / "config.yaml")
    assert study.kept_steps("1") == [4, 8]
    batch = study.batch("1", 5)
    inputs, targets = torch.from_numpy(batch.input_ids), torch.from_numpy(batch.targets)
    logits = study.model("1", 4)(inputs).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    assert loss.item() == pytest.approx(float(lab.table("metrics.csv", "1")[4]["loss"]), rel=1e-5)
    assert torch.equal(logits, AutoModelForCausalLM.from_pretrained(lab.results / "runs/null/model")(inputs).logits)
    assert (
        study.tokenizer("1").decode(batch.input_ids[0]).removeprefix("<|endoftext|>")[:12]
        in (lab.folder / "train.jsonl").read_text()
    )
    with pytest.raises(samerun.UserError, match="has steps 1 to 8, not 9"):
        study.batch("1", 9)


@pytest.mark.slow
def test_tables_need_no_torch(lab):
    script = "import samerun, sys; study = samerun.load(sys.argv[1]); study.runs, study.metrics; print(*sys.modules)"
    modules = subprocess.check_output(
        [sys.executable, "-c", script, lab.folder / "config.yaml"], cwd=REPOSITORY, text=True
    )
    assert {"torch", "transformers", "pandas"} & set(modules.split()) == {"pandas"}
