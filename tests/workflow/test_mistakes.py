"""Each mistake gets one message without a traceback, before a training job exists."""

import subprocess
import sys

import pytest


def only_error(lab):
    output = lab.snakemake(succeeds=False)
    assert not list(lab.store.glob("runs/*/*/jobs"))
    [error] = [line for line in output.splitlines() if line.startswith("samerun: error")]
    return error


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("  clip_norm:", "  clip_nrom:", "train.clip_nrom: unknown key; did you mean clip_norm?"),
        ("seed: 7", "seed: 7\nseed: 8", "config.yaml:3: seed: duplicate key, first on line 2"),
        ("train.jsonl", "absent.jsonl", "data.sources.text.path"),
        ("micro_batch_size: 2", "micro_batch_size: 4", "global_batch_size (6) must be a multiple of micro_batch_size"),
        ("hidden_size: 16", "hidden_size: 16\n    vocab_size: 100", "embedding"),
    ],
)
def test_mistake(new_lab, old, new, expected):
    lab = new_lab()
    config = lab.folder / "config.yaml"
    config.write_text(config.read_text().replace(old, new))
    assert expected in only_error(lab)


def test_planning_imports_neither_torch_nor_transformers(new_lab):
    lab = new_lab()
    lab.run(("scan",))
    command = [sys.executable, "-X", "importtime", "-m", "snakemake", "--profile", "local", "all", "-n"]
    output = subprocess.run(command, cwd=lab.folder, capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in output.stderr.splitlines()}
    assert "training.plan.graph" in modules
    assert not modules & {"torch", "transformers"}
