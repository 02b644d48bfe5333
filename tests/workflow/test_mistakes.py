"""Each mistake gets one message without a traceback, before a training job exists."""

import subprocess
import sys
from pathlib import Path

import pytest


def only_error(lab):
    output = lab.snakemake(succeeds=False)
    assert not list(lab.store.glob("runs/*/*/jobs"))
    [error] = [line for line in output.splitlines() if line.startswith("samerun: error")]
    return error


@pytest.mark.slow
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
    lab.run(())
    command = [sys.executable, "-X", "importtime", "-m", "snakemake", "--profile", "local", "all", "-n"]
    output = subprocess.run(command, cwd=lab.folder, capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in output.stderr.splitlines()}
    assert "training.plan.graph" in modules
    assert not modules & {"torch", "transformers"}


def test_an_alias_bomb_as_configfile_is_refused(new_lab):
    lab = new_lab()
    levels = [f"a{n}: &a{n} {{" + ", ".join(f"k{k}: *a{n - 1}" for k in range(9)) + "}" for n in range(1, 12)]
    (lab.folder / "bomb.yaml").write_text("\n".join(["a0: &a0 {k: 1}", *levels]))
    assert "bomb.yaml: more than 200,000 values" in lab.snakemake("--configfile", "bomb.yaml", succeeds=False)


@pytest.mark.slow
def test_a_folder_called_training_does_not_shadow_the_package(finished_lab):
    (finished_lab.folder / "training").mkdir()
    (finished_lab.folder / "training" / "__init__.py").write_text("raise SystemExit('the folder of the user')")
    finished_lab.set({"train.steps": 13})
    for command in (["snakemake", "--profile", "local", "all"], ["samerun", "verify"]):
        program = Path(sys.executable).with_name(command[0])
        subprocess.run([program, *command[1:]], cwd=finished_lab.folder, check=True)
    assert finished_lab.manifest()["step"] == 13
