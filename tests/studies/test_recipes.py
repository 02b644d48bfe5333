"""The three recipes, on stand-in data and models, and the services that they use."""

import json
import os
import shutil
import signal

import pytest

from experiments.stand_ins import write_stand_ins
from tests.results.services.hub_stand_in import HubStandIn
from tests.results.services.wandb_stand_in import WandbStandIn
from tests.support.faults import stepping
from tests.support.lab import kept, wait_until
from training.engine.loop.schedule import learning_rate
from training.plan.actions import PREPARATION
from training.settings.document import Document

pytestmark = pytest.mark.slow

# Keyed by the number of updates done, as the recipes give them.
RATES = {
    "gpt3-pile": {0: 1e-6, 1: 1.074875e-6, 4000: 3.005e-4, 8000: 5.9976316413e-4, 300000: 3.3e-4, 700000: 6e-5},
    "phi2-continued": {0: 1e-6, 1: 1.038e-6, 250: 1.05e-5, 500: 2e-5, 10000: 1.0882526e-5, 20000: 1e-6},
    "llama-finetune": {},
}
RATES["gpt3-pile"][600000] = 6e-5


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    write_stand_ins(folder)
    return folder


@pytest.fixture
def recipe_lab(new_lab, stand_ins):
    def make(name, changes=None):
        lab = new_lab()
        lab.settings = Document({"extends": f"experiments/{name}.yaml", "name": name})
        lab.set(changes or {})
        for target in (lab.folder, lab.folder / "stand-ins"):
            shutil.copytree(stand_ins, target, dirs_exist_ok=True)
        return lab

    return make


@pytest.mark.parametrize("name", RATES)
def test_full_size_recipe_builds_its_dag_with_the_recipes_rates(recipe_lab, name):
    lab = recipe_lab(name, {"tokenizer": {"pretrained": "models/llama"}})
    rates = RATES[name]
    if name == "llama-finetune":  # its length is in epochs, so the data has to fill some batches
        examples = lab.folder / "data/samsum"
        for file in examples.iterdir():
            file.write_text(file.read_text() * 150)
    lab.run(PREPARATION if name == "llama-finetune" else ())
    assert "train main to step" in lab.snakemake("-n")
    way = lab.spec().trajectory
    if name == "llama-finetune":
        epoch = way.steps // 3
        rates = {0: 1e-4, epoch - 1: 1e-4, epoch: 8.5e-5, 2 * epoch: 7.225e-5, way.steps - 1: 7.225e-5}
    assert {done: learning_rate(way, done + 1) for done in rates} == pytest.approx(rates, rel=1e-6)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("gpt3-pile", marks=pytest.mark.slow),
        "phi2-continued",
        pytest.param("llama-finetune", marks=pytest.mark.slow),
    ],
)
def test_twin_learns_and_survives_a_kill(recipe_lab, faults, name):
    undisturbed, killed = recipe_lab(f"{name}-small"), recipe_lab(f"{name}-small")
    undisturbed.run()
    losses = [float(row["loss"]) for row in undisturbed.table("metrics.csv")]
    assert losses[-1] < losses[0] - 0.3
    assert (undisturbed.results / "report.html").exists()

    faults.set_trap("os.rename", r"-> .*/steps[^/]*/0+15-[\w-]+$", signal.SIGKILL)
    killed.run_to_results()
    assert [allocation["reason"] for allocation in killed.manifest()["allocations"]] == ["killed", "finished"]
    assert killed.outcome() == undisturbed.outcome()

    run = undisturbed.results / "runs" / "main"
    if name == "gpt3-pile":
        assert {row["step"] for row in killed.table("norms.csv")} == {"10", "20", "30"}
        assert [row["step"] for row in killed.table("evaluations.csv") if row["split"] == "test"][:1] == ["30"]
    elif name == "llama-finetune":
        assert "TFLOP/s" in (run / "monitor" / "flops.txt").read_text()
        assert not undisturbed.spec().trajectory.final().has("optimizer")
    else:
        assert len(undisturbed.manifest()["warnings"]) >= 2


def test_services_get_each_step_once_across_restarts(new_lab, faults, monkeypatch):
    settings = {"train.steps": 20, "checkpoint": {"every_steps": 5, "keep_last": 1}, "monitor": {"profiler": True}}
    settings |= {"evaluation": {"every_steps": 10, "generation": {"prompts": ["the cat"], "max_new_tokens": 4}}}
    settings |= {"resources.setup": ["export TOKEN=hunter2"]}
    lab = new_lab(settings | {"tracking": {"wandb": {}}, "upload": {"repo": "lab/model", "checkpoints": "all"}})
    with HubStandIn() as hub, WandbStandIn() as wandb:
        for name, value in (wandb.environment | hub.environment).items():
            monkeypatch.setenv(name, value)
        faults.brake()
        spec = lab.start_job()
        attempt = stepping(spec.job)
        os.kill(attempt.note("processes")["pids"][0], signal.SIGUSR2)
        attempt = stepping(spec.job, after=attempt)
        wait_until(lambda: attempt.note("progress")["step"] > 6, "a step after a checkpoint")
        wait_until(lambda: wandb.history and wandb.history[-1]["step"] % 5 and wandb.history[-1]["step"] > 6, "W&B")
        assert wandb.states[-1] == "running"
        os.kill(attempt.note("processes")["pids"][0], signal.SIGKILL)
        faults.release()
        hub.commit_failures += [403] * 10  # for each upload, since a later one makes up for those that failed
        assert "lab/model" in lab.snakemake(succeeds=False)
        assert {action.stage for action in lab.stale()} == {"upload"}
        hub.commit_failures.clear()
        lab.snakemake()
        assert "Nothing to be done" in lab.snakemake()
        assert set(hub.repos["lab/model"]) == {"main", "step-5", "step-10", "step-15", "step-20"}
        model = lab.results / "runs/main/model/model.safetensors"
        assert hub.repos["lab/model"]["main"]["model.safetensors"] == model.read_bytes()
        assert len(wandb.run_ids) == 1
        first_end = wandb.states.index("finished")
        assert wandb.states[first_end - 2 : first_end] == ["failed", "running"]
        # An evaluation that ends after the training opens the run again.
        assert set(wandb.states[first_end::2]) == {"finished"} and wandb.states[-1] == "finished"
        assert any("system.proc.memory.rssMB" in sample for sample in wandb.system_metrics)
        sent = b"".join(body for _, body in wandb.requests)
        assert b"global_batch_size" in sent and b"hunter2" not in sent and b"lab/model" not in sent
        assert not [path for path, _ in wandb.requests if "meta-data" in path]
        assert [row["step"] for row in wandb.history if "train/loss" in row] == list(range(1, 21))
        assert [row["step"] for row in wandb.history if "validation/held/loss" in row] == [10, 20]
    assert list(kept(spec)) == [20]
    assert (lab.results / "runs/main/monitor/trace-rank-0.json").exists()
    assert [sample["step"] for sample in json.loads((lab.results / "runs/main/samples.json").read_text())] == [10, 20]
