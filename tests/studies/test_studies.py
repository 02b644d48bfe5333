"""Several runs from one file."""

import csv
import shutil
import subprocess
import tarfile

import pytest

from tests.support.lab import Lab, write_documents
from tests.support.studies import COOLDOWNS, steps_executed, trained_alone
from training.results.status import run_status

pytestmark = pytest.mark.slow

OWN_MODEL = """
import torch


class Net(torch.nn.Module):
    def __init__(self, vocab_size, width):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(vocab_size, width), torch.nn.Linear(width, vocab_size)

    def forward(self, input_ids, position_ids=None):
        return self.head(self.embedding(input_ids).tanh())
"""


def to_train(lab):
    return {action.arguments["run"].stem for action in lab.stale() if action.stage == "train"}


def test_cooldowns_share_their_trunk(new_lab):
    lab = new_lab(COOLDOWNS | {"evaluation.every_steps": 60})
    lab.run_to_results()
    assert steps_executed(lab) == 440
    for steps in (100, 200, 400):
        assert lab.outcome(f"steps={steps}") == trained_alone(new_lab, steps)
    assert [row["step"] for row in lab.table("evaluations.csv", "steps=200")][::4] == ["60", "120", "180", "200"]


def test_a_grid_with_a_diverging_rate_and_a_failing_run_gives_the_report(new_lab):
    lab = new_lab({"sweep": {"optimizer.lr": [0.003, 0.01, 1e30], "seed": [1, 2]}, "evaluation.inline": True})
    lab.set({"evaluation.at_start": True})
    lab.snakemake()
    with (lab.results / "summary.csv").open() as file:
        summary = [(float(row["optimizer.lr"]), row["seed"], row["state"]) for row in csv.DictReader(file)]
    assert summary == [(lr, seed, "diverged" if lr > 1 else "finished") for lr in (0.003, 0.01, 1e30) for seed in "12"]
    assert "diverged" in (lab.results / "report.html").read_text()
    assert run_status(lab.stored("lr=1e+30,seed=1"))["validation_loss"] is None
    assert "Nothing to be done" in lab.snakemake()

    lab.set({"sweep": {"optimizer.lr": [0.003, 0.01, 0.02], "seed": [1, 2]}})
    assert to_train(lab) == {"lr=0.02,seed=1", "lr=0.02,seed=2"}

    (lab.folder / "opt.py").write_text("import torch\nclass Bad(torch.optim.SGD):\n def step(self): 1 / 0\n")
    runs = {"good": {"seed": 1}, "bad": {"optimizer.name": "opt.py:Bad", "resources.max_restarts": 0}}
    lab.set({"sweep": {}, "runs": runs})
    assert "ZeroDivisionError" in lab.snakemake(succeeds=False)
    assert [lab.manifest(run)["state"] for run in runs] == ["finished", "failed"]
    assert "ZeroDivisionError" in (lab.results / "report.html").read_text()


def test_three_stages(new_lab, capsys):
    cooldown = {"name": "wsd", "cooldown_steps": 4}
    runs = {
        "base": {},
        "same": {"from": {"run": "base", "step": 8}},
        "cool": {"from": {"run": "base", "step": 8}, "data.mixture": {"text": 1, "more": 3}, "schedule": cooldown},
        "tune": {"from": {"run": "cool", "load": "weights"}, "data.mixture": ["qa"], "train.steps": 3}
        | {"data.batching": "packing"},
    }
    sources = {"more": {"path": "more.jsonl"}, "qa": {"path": "more.jsonl", "prompt": "Q:", "completion": " {text}"}}
    lab = new_lab({f"data.sources.{name}": source for name, source in sources.items()})
    write_documents(lab.folder / "more.jsonl", 50, seed=5)
    lab.set({"data.mixture": ["text"], "runs": runs, "evaluation.at_start": True})
    lab.run_to_results()

    # With everything taken over and nothing changed, going on from a step is the run itself.
    assert lab.outcome("same") == lab.outcome("base")
    assert lab.outcome("cool")[2][:8] == lab.outcome("base")[2][:8]
    assert lab.spec("cool").trajectory.final().record.positions == {"text": 48 + 6, "more": 18}
    cool, tune = lab.table("evaluations.csv", "cool"), lab.table("evaluations.csv", "tune")
    assert (tune[0]["step"], tune[0]["value"]) == ("0", cool[0]["value"])
    assert lab.samerun("diff", "same", "cool") == lab.samerun("diff", "cool", "tune") == 0
    [hint] = [line for line in capsys.readouterr().out.splitlines() if "go on from runs that differ" in line]
    assert hint.endswith("samerun diff results/tiny/runs/base results/tiny/runs/cool")

    runs["tune"]["optimizer.lr"] = 0.001
    lab.set({"runs": runs})
    assert to_train(lab) == {"tune"}
    runs["cool"]["from"]["step"] = 5  # a step that was never saved
    lab.set({"runs": runs})
    assert to_train(lab) == {"base-to-5", "cool", "tune"}


def test_a_bundle_lists_code_from_outside_the_working_folder_like_data(new_lab, tmp_path_factory):
    code = tmp_path_factory.mktemp("elsewhere") / "net.py"
    code.write_text(OWN_MODEL)
    lab = new_lab({"model": {"architecture": f"{code}:Net"}})
    lab.set({"model.settings": {"width": 8}})
    lab.run_to_results()
    assert lab.samerun("bundle", "-o", "bundle.tar.gz") == 0
    with tarfile.open(lab.folder / "bundle.tar.gz") as archive:
        listed = archive.extractfile("data.sha256").read()
    checked = subprocess.run(["sha256sum", "-c"], input=listed, cwd=lab.folder, capture_output=True, check=True)
    assert f"{code}: OK" in checked.stdout.decode()


def test_own_model_file_and_a_bundle_of_it(new_lab, tmp_path, capsys):
    lab = new_lab({"runs": {"baseline": {}, "mine": {"model": {"architecture": "my/net.py:Net"}}}})
    lab.set({"runs.mine": {"model.architecture": "my/net.py:Net", "model.settings": {"width": 8}}})
    (lab.folder / "my").mkdir()
    (lab.folder / "my/net.py").write_text(OWN_MODEL)
    lab.run()
    assert lab.samerun("bundle", "-o", str(tmp_path / "bundle.tar.gz")) == 0

    reader = Lab.__new__(Lab)
    reader.folder, reader.settings, reader.calls = tmp_path / "reader", lab.settings, []
    with tarfile.open(tmp_path / "bundle.tar.gz") as archive:
        archive.extractall(reader.folder, filter="data")
    for name in ("train.jsonl", "held.jsonl"):
        shutil.copy(lab.folder / name, reader.folder)
    reader.snakemake()
    assert [reader.outcome(run) for run in ("baseline", "mine")] == [lab.outcome(run) for run in ("baseline", "mine")]
    assert reader.samerun("verify", "--against", ".") == 0

    (lab.folder / "my/net.py").write_text(OWN_MODEL.replace("tanh", "relu"))
    assert to_train(lab) == {"mine"}
    lab.run_to_results()
    capsys.readouterr()
    assert lab.samerun("verify", "--against", str(tmp_path / "bundle.tar.gz")) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[:2] == ["baseline: the same bits", "mine: the weights differ, from step 1 on"]
    assert [line.partition(":")[0] for line in lines[2:]] == ["  content code.my/net.py"]
