"""Each released samerun, taken from git history, and an experiment that touches everything that decides bits."""

import json
import os
import shutil
import subprocess
import sys

from tests.engine.tiny import write_pretrained
from tests.support.lab import REPOSITORY, sentences, write_documents

FORMAT_1, LATEST = RELEASES = ("2175d0d", "0f09cc3")
TEMPLATE = "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}{{ eos_token }}{% endfor %}"
# Its larger tensors are big enough to be built on disk.
WIDE = {"hidden_size": 64, "intermediate_size": 4200, "num_hidden_layers": 1, "num_attention_heads": 2}
EXACT = {"train.determinism": "exact"}
EXPERIMENT = {
    "train.steps": 6,
    "checkpoint": {"every_steps": 2, "keep_last": 1},
    "evaluation": {"samples": 9, "every_steps": 2},
    "runs": {
        "exact-1": EXACT | {"model.settings": WIDE},
        "exact-3": EXACT | {"seed": 8, "resources.devices_per_node": 3, "train.global_batch_size": 10},
        "lora": {
            **EXACT,
            "model.pretrained": "base",
            "model.architecture": None,
            "model.settings": {},
            "peft": {"targets": ["q_proj", "up_proj"]},
            "export.merge_adapter": True,
        },
        "mixture": {
            "data.sources.more": {"path": "more.jsonl"},
            "data.mixture": {"text": 7, "more": 3},
            "data.holdout": 0.1,
            "data.isolate_documents": True,
            "schedule": {"name": "cosine", "min_lr_ratio": 0.1},
            "resources.devices_per_node": 2,
        },
        "chat": {
            **EXACT,
            "data.sources.text": {"path": "chat.jsonl", "messages": "messages", "chat_template": TEMPLATE},
            "data.batching": "padding",
            "data.sequence_length": 96,
            "model.architecture": "gpt2",
            "model.settings": {"n_embd": 16, "n_layer": 1, "n_head": 2},
            "train.precision": "bf16-mixed",
        },
    },
}
TO_RESULTS = ("scan", "train_tokenizer", "tokenize", "check", "train", "evaluate", "export", "publish")
_RUN_ALL = """
import sys
from training.launch.devices import settle_devices
if sys.argv[1].endswith("2175d0d"):
    from training.plan.direct import run_directly
else:
    from training.without_snakemake import run_without_snakemake as run_directly
from training.plan.plan import Planner
from training.settings.experiment import load_experiment
import training
assert training.__file__.startswith(sys.argv[1]), training.__file__
run_directly(Planner(settle_devices(load_experiment(), "local")), sys.argv[2:] or None)
"""


def unpack_release(commit, folder):
    folder.mkdir()
    archive = subprocess.run(["git", "archive", commit], cwd=REPOSITORY, capture_output=True)
    assert not archive.returncode, f"the clone needs its whole history: {archive.stderr.decode()}"
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


def use_files_of(release, lab):
    """Gives the lab the Snakefile and the profiles that the release's `samerun init` writes."""
    for name in ("workflow", "profiles"):
        shutil.rmtree(lab.folder / name)
    for name in ("local", "slurm"):
        (lab.folder / name).unlink()
    command = [sys.executable, "-P", "-m", "training.cli", "init", "."]
    subprocess.run(command, cwd=lab.folder, env=os.environ | {"PYTHONPATH": str(release)}, check=True)


def run_release(release, lab, *stages, wait=True):
    """The release's own code does all the work, in the lab's folder."""
    path = os.pathsep.join(filter(None, [str(release), os.getenv("PYTHONPATH")]))
    command = [sys.executable, "-P", "-c", _RUN_ALL, release, *stages]
    process = subprocess.Popen(command, cwd=lab.folder, env=os.environ | {"PYTHONPATH": path})
    assert not (wait and process.wait())
    return process


def write_inputs(lab):
    write_documents(lab.folder / "more.jsonl", 100, seed=3)
    turns = [
        [{"role": "user", "content": text[:20]}, {"role": "assistant", "content": text[20:]}]
        for text in sentences(60, seed=4)
    ]
    (lab.folder / "chat.jsonl").write_text("".join(json.dumps({"messages": turn}) + "\n" for turn in turns))
    shutil.rmtree(lab.folder / "base", ignore_errors=True)
    write_pretrained(lab.folder / "base", "llama", vocab_size=300, **WIDE)
