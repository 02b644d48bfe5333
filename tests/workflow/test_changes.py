"""The table of changes in docs/architecture.md, through real Snakemake. What computed is read off the disk."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.lab import edit, make_costly, write_documents

pytestmark = pytest.mark.slow

WRITTEN_BY = {
    "hash": "store/hashes.json",
    "train_tokenizer": "store/tokenizers/*/*/tokenizer.json",
    "tokenize": "store/tokens/*/*/*.bin",
    "check": "store/checks/*/*/check.json",
    "train": "store/runs/*/*/jobs/*/attempts/*/start.json",
    "evaluate": "store/runs/*/*/results/*/validation-*.json",
    "export": "store/runs/*/*/results/*/export-*/config.json",
    "publish": "results/tiny/runs/main/manifest.json",
    "plots": "results/tiny/summary.csv",
    "report": "results/tiny/report.html",
}
RESULTS = {"publish", "plots", "report"}
TRAINING = {"train", "evaluate", "export", *RESULTS}

PLAIN_TRANSFORMERS = """
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
model, tokenizer = AutoModelForCausalLM.from_pretrained(sys.argv[1]), AutoTokenizer.from_pretrained(sys.argv[1])
texts = [json.loads(line)["text"] for line in open(sys.argv[2])]
ids = [token for text in texts for token in tokenizer(text).input_ids + [tokenizer.eos_token_id]]
rows = torch.tensor([ids[16 * n : 16 * n + 17] for n in range(9)])
print(model(rows, labels=rows).loss.item())
"""


def written(lab):
    return {
        (stage, str(path.relative_to(lab.folder)), path.stat().st_mtime_ns)
        for stage, pattern in WRITTEN_BY.items()
        for path in lab.folder.glob(pattern)
    }


def computed(lab, *words):
    before = written(lab)
    lab.output = lab.snakemake(*words)
    lab.new_files = [stage for stage, _, _ in written(lab) - before]
    return set(lab.new_files)


def test_each_change_reruns_what_it_makes_stale(new_lab):
    lab = new_lab({"evaluation.every_steps": 6, "checkpoint": {"every_steps": 4}}, own_code=True)
    assert computed(lab) == set(WRITTEN_BY)
    assert lab.output.rstrip().endswith(str(lab.results / "report.html"))
    assert len(lab.output.splitlines()) <= 40 and "jobid" not in lab.output
    assert f"step 12/12  loss {float(lab.table('metrics.csv')[-1]['loss']):.4f}" in lab.output
    first = lab.outcome()
    assert {row["mfu"] for row in lab.table("metrics.csv")} == {""}
    assert "Model FLOPs utilisation" not in (lab.results / "report.html").read_text()
    losses = [float(row["value"]) for row in lab.table("evaluations.csv") if row["metric"] == "loss"]
    command = [sys.executable, "-c", PLAIN_TRANSFORMERS, lab.results / "runs/main/model", lab.folder / "held.jsonl"]
    assert len(losses) == 2
    assert float(subprocess.check_output(command)) == pytest.approx(losses[-1], abs=1e-4)

    # Nothing that matters: spelling, place, Snakemake's memory, how it is run, comments in the code.
    lab.set({"resources.devices_per_node": 2, "checkpoint.keep_last": 1, "on_code_change": "retrain"})
    lab.set({"monitor": {"norms_every_steps": 1000}, "tracking": {"wandb": {"mode": "disabled"}}})
    edit(lab.folder / "config.yaml", "lr: 0.01", "lr: 1e-2  # the same")
    edit(lab.folder / "training/engine/loop/loop.py", "\ndef train(", "\n# A comment.\n\n\ndef train(")
    shutil.rmtree(lab.folder / ".snakemake")
    lab.folder = lab.folder.rename(lab.folder.with_name("moved"))
    assert computed(lab) == set()
    assert "Nothing to be done" in lab.snakemake("-n")
    lab.set({"resources.devices_per_node": 1})

    os.utime(lab.folder / "held.jsonl")
    (lab.folder / "train.jsonl").rename(lab.folder / "renamed.jsonl")
    lab.set({"data.sources.text.path": "renamed.jsonl"})
    assert "Nothing to be done" in lab.snakemake("-n")
    assert computed(lab) == {"hash"}

    with (lab.folder / "analysis/report.py").open("a") as file:
        file.write("EDITED = True\n")
    assert computed(lab) == {"plots", "report"}

    write_documents(lab.folder / "held.jsonl", 20, seed=3)
    lab.set({"evaluation.every_steps": 4})
    assert computed(lab) == {"hash", "tokenize", "check", "train", "evaluate", *RESULTS}
    assert {row["step"] for row in lab.table("evaluations.csv")} == {"4", "8", "12"}  # 4 is replayed
    assert "a replay of steps 1 to 4" in lab.output and lab.outcome() == first

    lab.set({"evaluation.every_steps": None})
    assert computed(lab, "--config", "optimizer={lr: 2e-2}") == TRAINING
    assert lab.outcome() != first
    assert computed(lab) == RESULTS
    assert lab.outcome() == first

    lab.set({"train.steps": 15})
    assert computed(lab) == {"check", *TRAINING}
    assert [(a["first_step"], a["last_step"]) for a in lab.manifest()["allocations"]] == [(1, 12), (13, 15)]
    assert lab.outcome()[2][:12] == first[2]

    edit(
        lab.folder / "training/engine/loop/loop.py",
        "learning_rate(trajectory, step)",
        "learning_rate(trajectory, step) / 2",
    )
    lab.set({"on_code_change": "protect"})
    assert re.search(r"changed .*\(training/engine/loop/loop.py\); training it anew", plan := lab.snakemake("-n"))
    assert re.search(r"^train +1$", plan, re.MULTILINE)
    make_costly(lab, hours=2)
    refusal = lab.snakemake(succeeds=False)
    assert all(word in refusal for word in ("2.0 device-hours", "loop.py", "samerun verify", "retrain", "keep"))
    assert re.search(r"^train +1$", lab.snakemake("-n", "--config", "on_code_change=retrain"), re.MULTILINE)
    assert computed(lab, "--config", "on_code_change=keep") == set()
    assert computed(lab) == set()


def test_one_changed_file_of_a_hundred_is_tokenized_alone(new_lab):
    lab = new_lab()
    lab.run(("train_tokenizer",))
    shutil.copytree(lab.spec().engine.tokenizer, lab.folder / "tokenizer")
    for number in range(100):
        write_documents(lab.folder / "corpus" / f"{number}.jsonl", 3, seed=number)
    lab.set({"data.sources.text.path": "corpus", "tokenizer": {"pretrained": "tokenizer"}})
    lab.run()
    write_documents(lab.folder / "corpus" / "42.jsonl", 4, seed=1000)
    before = written(lab)
    lab.run()
    stages = [stage for stage, _, _ in written(lab) - before]
    assert set(stages) == {"hash", "tokenize", "check", *TRAINING}
    assert stages.count("tokenize") == 1

    lab.set({"tokenizer": {"train": {"vocab_size": 300}}})
    [tokenize, _] = sorted(
        (action for action in lab.stale() if action.stage == "tokenize"), key=lambda action: action.label
    )[::-1]
    assert len(tokenize.arguments["pieces"]) == 100
