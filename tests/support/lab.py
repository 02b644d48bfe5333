"""A user's experiment folder with a tiny model and generated text, and the ways to run and look at it."""

import contextlib
import csv
import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import yaml

from training import cli
from training.launch import jobs
from training.launch.devices import settle_devices
from training.plan.actions import PREPARATION
from training.plan.plan import Planner
from training.plan.without_snakemake import run_without_snakemake
from training.settings.document import Document
from training.settings.experiment import load_experiment
from training.store.files import read_checked_json, write_checked_json
from training.store.run.inventory import Inventory
from training.store.store import Store

REPOSITORY = Path(__file__).parents[2]
TINY = {
    "name": "tiny",
    "seed": 7,
    "tokenizer": {"train": {"vocab_size": 300}},
    "data": {
        "sequence_length": 16,
        "sources": {"text": {"path": "train.jsonl"}, "held": {"path": "held.jsonl"}},
        "validation": ["held"],
    },
    "model": {
        "architecture": "llama",
        "settings": {"hidden_size": 16, "intermediate_size": 30, "num_hidden_layers": 1, "num_attention_heads": 2},
    },
    "train": {"steps": 12, "global_batch_size": 6, "micro_batch_size": 2, "clip_norm": 0.5},
    "optimizer": {"lr": 0.01},
    "schedule": {"name": "constant", "warmup_steps": 2},
    "evaluation": {"samples": 9},
    "resources": {"device": "cpu", "devices_per_node": 1},
}


def sentences(count, seed):
    pick = random.Random(seed).choice
    who, does, what = ["the cat", "a fox", "our queen"], ["sees", "paints", "forgets"], ["rivers", "the moon", "bread"]
    return [" ".join(f"{pick(who)} {pick(does)} {pick(what)}." for _ in range(4)) for _ in range(count)]


def write_documents(path, count, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in sentences(count, seed)))


def wait_until(condition, what, seconds=400, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
    return value


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def make_costly(lab, hours):
    """As if each checkpoint had taken this long to reach."""
    for record in lab.store.glob("runs/*/*/steps*/*/record.json"):
        write_checked_json(record, read_checked_json(record) | {"device_seconds": hours * 3600})


def kept(spec):
    return {each.step: each.resumable for each in spec.trajectory.stored() if each.has("weights")}


class Lab:
    def __init__(self, folder, changes=None, own_code=False):
        """With `own_code`, the folder is a checkout of its own, whose source a test may edit."""
        self.folder, self.settings, self.calls = folder, Document(TINY).copy(), []
        cli.main(["init", str(folder)])
        if own_code:
            for name in ("training", "analysis", "workflow", "envs"):
                shutil.copytree(REPOSITORY / name, folder / name, dirs_exist_ok=True)
        write_documents(folder / "train.jsonl", 200, seed=1)
        write_documents(folder / "held.jsonl", 20, seed=2)
        self.set(changes or {})

    def set(self, changes):
        for key, value in changes.items():
            self.settings.assign(key, value, "")
        (self.folder / "config.yaml").write_text(yaml.safe_dump(self.settings.values, sort_keys=False))

    @property
    def results(self):
        return self.folder / "results" / self.settings.values["name"]

    @property
    def store(self):
        return self.folder / self.settings.values.get("store", "store")

    def start_snakemake(self, *words, profile="local", prefix=(), targets=("all",)):
        log = self.folder / f"snakemake-{len(self.calls)}.log"
        with log.open("w") as file:
            command = [*prefix, sys.executable, "-m", "snakemake", "--profile", profile, *targets, *words]
            call = subprocess.Popen(command, cwd=self.folder, stdout=file, stderr=file, start_new_session=True)
        call.output = log.read_text
        self.calls.append(call)
        return call

    def snakemake(self, *words, profile="local", succeeds=True, targets=("all",)):
        return self.finish(self.start_snakemake(*words, profile=profile, targets=targets), succeeds)

    def finish(self, call, succeeds=True):
        assert (call.wait(timeout=900) == 0) == succeeds, call.output()
        assert "Traceback" not in call.output(), call.output()
        return call.output()

    def planner(self):
        with contextlib.chdir(self.folder):
            return Planner(settle_devices(load_experiment(), "local"))

    def run(self, stages=None):
        """The same actions as under Snakemake, but only the trainer gets processes of its own."""
        with contextlib.chdir(self.folder):
            return run_without_snakemake(self.planner(), stages)

    def run_to_results(self):
        return self.run((*PREPARATION, "train", "evaluate", "export", "publish"))

    def stale(self):
        with contextlib.chdir(self.folder):
            return self.planner().plan().actions

    def spec(self, run="main"):
        with contextlib.chdir(self.folder):
            return next(each.spec for each in self.planner().current_runs() if each.spec.name == run)

    def stored(self, run="main"):
        return Inventory(self.spec(run))

    def kept(self, run="main"):
        """The steps that have their weights, and whether each has its optimizer too."""
        return kept(self.spec(run))

    def start_job(self):
        """The training job alone, as if Snakemake had died after starting it."""
        with contextlib.chdir(self.folder):
            planner = self.planner()
            [spec] = run_without_snakemake(planner, PREPARATION).specs
            jobs.submit(spec, planner.folder / "runs" / "main.json", "local", again=False)
        return spec

    def samerun(self, *words):
        """Returns the exit status or the error message."""
        try:
            with contextlib.chdir(self.folder):
                cli.main(words)
        except SystemExit as ending:
            return ending.code
        return 0

    def manifest(self, run="main"):
        return json.loads((self.results / "runs" / run / "manifest.json").read_text())

    def table(self, name, run="main"):
        with (self.results / "runs" / run / name).open() as file:
            return list(csv.DictReader(file))

    def outcome(self, run="main"):
        """What must not depend on ranks or interruptions."""
        columns = ("step", "loss", "lr", "grad_norm", "tokens_seen")
        rows = [[row[column] for column in columns] for row in self.table("metrics.csv", run)]
        assert [row[0] for row in rows] == [str(step) for step in range(1, self.manifest(run)["steps"] + 1)]
        weights = (self.results / "runs" / run / "model" / "model.safetensors").read_bytes()
        return self.manifest(run)["weights_digest"], weights, rows

    def everything(self, run="main"):
        """The outcome, the evaluations and the norms."""
        norms = self.table("norms.csv", run) if (self.results / "runs" / run / "norms.csv").exists() else None
        return self.outcome(run), self.table("evaluations.csv", run), norms

    def attempts(self):
        """How often training was started in the store."""
        return len(list(self.store.glob("runs/*/*/jobs/*/attempts/*")))

    def close(self):
        for call in self.calls:
            if call.poll() is None:
                os.killpg(call.pid, 9)
        for job in jobs.live_jobs(Store(self.store)):
            job.stop_request.touch()
