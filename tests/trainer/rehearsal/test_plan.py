"""`samerun plan`, and the same check before a job is queued."""

import ctypes
import gc
import json

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from tests.engine import tiny
from tests.ranks import on_ranks
from tests.trainer.rehearsal.models import LLAMA_8B, LLAMA_70B
from training.engine import sharding
from training.engine.hardware import Hardware
from training.errors import UserError
from training.plan.actions import PREPARATION
from training.plan.without_snakemake import run_without_snakemake
from training.trainer.rehearsal.fit import Placement
from training.trainer.rehearsal.memory import blank_batches

PUBLIC = {"run", "parameters", "non_embedding_parameters", "tokens", "flops", "memory_bytes", "fits", "device_hours"}
PUBLIC |= {"checkpoint_bytes", "stale"}
BIG = {
    "data.sequence_length": 8192,
    "train": {"steps": 1000, "global_batch_size": 512},
    "resources.devices_per_node": 8,
}


def plan(lab, capsys, *words):
    capsys.readouterr()
    assert lab.samerun("plan", "--json", *words) == 0
    return {row["run"]: row for row in json.loads(capsys.readouterr().out)}


@pytest.mark.slow
def test_llama_3_without_data_weights_or_a_gpu(new_lab, capsys):
    runs = {"8b": {"model": {"pretrained": "config-only"}, "resources.nodes": 8}, "70b": {"model.settings": LLAMA_70B}}
    lab = new_lab(BIG | {"runs": runs})
    (lab.folder / "train.jsonl").unlink()
    (lab.folder / "config-only").mkdir()
    (lab.folder / "config-only/config.json").write_text(json.dumps(LLAMA_8B | {"model_type": "llama"}))
    small, large = plan(lab, capsys, "--gpu", "H100").values()
    assert set(small) >= PUBLIC and not lab.store.exists()
    assert (small["parameters"], large["parameters"]) == (8_030_261_248, 70_553_706_496)
    assert small["non_embedding_parameters"] == 8_030_261_248 - 2 * 128256 * 4096
    assert (small["tokens"], small["checkpoint_bytes"]) == (1000 * 512 * 8192, 12 * 8_030_261_248)
    assert small["flops"] / small["tokens"] == pytest.approx(57.9e9, rel=1e-3)
    assert small["device_hours"] == pytest.approx(small["flops"] / (0.4 * 989e12) / 3600)
    assert (small["fits"], large["fits"]) == (True, False)
    assert "train.jsonl" in small["stale"][0]

    advice = large["advice"].partition("It fits with ")[2].rpartition(" (")[0]
    assert advice.startswith("resources.nodes")
    followed = plan(lab, capsys, "70b", "--gpu", "H100", "--config", *advice.replace(": ", "=").split(", "))
    assert followed["70b"]["fits"]


@pytest.mark.slow
def test_what_is_stale_and_why(new_lab, capsys):
    lab = new_lab()
    assert plan(lab, capsys)["main"]["stale"][0] == "steps 1 to 12 are still to train"
    lab.run()
    done = plan(lab, capsys)["main"]
    assert (done["stale"], done["parameters"]) == ([], lab.manifest()["parameters"])
    seconds = sum(float(row["step_seconds"]) for row in lab.table("metrics.csv"))
    assert done["device_hours"] == pytest.approx(seconds / 3600, rel=1e-2)
    assert "assume 40% MFU" in plan(lab, capsys, "--gpu", "H100")["main"]["notes"][-1]  # a CPU's speed says nothing
    lab.set({"train.steps": 24})
    longer = plan(lab, capsys)["main"]
    assert longer["stale"][:2] == ["steps 13 to 24 are still to train", "train.steps was 12 and is 24"]
    assert longer["device_hours"] == pytest.approx(2 * done["device_hours"])
    assert lab.samerun("plan") == 0 and "train.steps was 12" in capsys.readouterr().out
    assert "--gpu: must be one of" in lab.samerun("plan", "--gpu", "H101")


@pytest.mark.slow
def test_a_run_that_cannot_fit_is_refused_before_the_queue(new_lab, monkeypatch):
    from training.plan.plan import Planner
    from training.settings.experiment import load_experiment

    def prepare():
        return run_without_snakemake(Planner(load_experiment(), "slurm"), PREPARATION)

    train = {"steps": 5, "global_batch_size": 64, "micro_batch_size": 64}
    wide = {"hidden_size": 1024, "intermediate_size": 8192, "num_hidden_layers": 2, "num_attention_heads": 8}
    on_gpu = {"device": "cuda", "gpu": "1G"}
    lab = new_lab({"model.settings": wide, "data.sequence_length": 128, "train": train, "resources": on_gpu})
    monkeypatch.chdir(lab.folder)
    with pytest.raises(UserError, match="run main does not fit"):
        prepare()
    lab.set({"resources.gpu": "2G", "train.global_batch_size": 256, "train.micro_batch_size": 256})
    with pytest.raises(UserError, match=r"It fits with train.sum_group: 1, train.micro_batch_size: \d+ .*other bits"):
        prepare()
    lab.set({"train.micro_batch_size": 8, "train.sum_group": 1})
    first_wait = next(action for action in prepare().actions if action.stage == "train")
    assert "rehearse" in {action.stage for action in first_wait.needs}
    assert "rehearse" not in {action.stage for action in prepare().actions}


DEEP = {"hidden_size": 128, "intermediate_size": 344, "num_hidden_layers": 9, "num_attention_heads": 4}
SHAPES = {
    "activations": {"model": {"settings": DEEP}, "sequence_length": 128},
    "weights": {
        "model": {"settings": DEEP | {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 7}},
        "train": {"activation_checkpointing": True, "determinism": "exact"},
    },
    "many rounds": {"model": {"settings": DEEP}, "train": {"global_batch_size": 16, "micro_batch_size": 1}},
    "small": {
        "model": {"settings": DEEP},
        "train": {"global_batch_size": 16, "micro_batch_size": 1},
        "seed": 1,
        "sequence_length": 16,
    },
    "logits": {
        "architecture": "gpt2",
        "model": {"settings": {"n_embd": 64, "n_layer": 2, "n_head": 2, "vocab_size": 20000}},
        "sequence_length": 128,
        "train": {"sharding": "grad_op"},
    },
}


class MallocInfo(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = [("counts", ctypes.c_size_t * 10)]


class AllocatedPeak(TorchDispatchMode):
    """Asks glibc after each operation, so that neither fake tensors nor torch's tracker take part."""

    def __init__(self):
        super().__init__()
        self.ask = ctypes.CDLL(None).mallinfo2
        self.ask.restype = MallocInfo
        self.before = self.peak = self.allocated()

    def allocated(self):
        counts = self.ask().counts
        return counts[4] + counts[7]  # mapped, and in the heap

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        self.peak = max(self.peak, self.allocated())
        return result


def measured_peak(spec, small_on_cpu):
    sharding.SMALL_ON_CPU = small_on_cpu
    for _ in ("imports and caches fill", "measured"):
        gc.collect()
        watch = AllocatedPeak()
        engine = tiny.start(spec, resuming=True)
        with watch:
            for step in (1, 2):
                assert engine.step(step, blank_batches(engine), 1, 0.0).finite
        del engine
    return watch.peak - watch.before


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_the_memory_is_within_15_percent_of_a_real_step(tokenizer, monkeypatch, shape):
    monkeypatch.setattr(sharding, "SMALL_ON_CPU", sharding.SMALL_ON_CPU if shape == "small" else 0)
    spec = tiny.make_spec(tokenizer, devices_per_node=2, **SHAPES[shape])
    measured = on_ranks(2, measured_peak, spec, sharding.SMALL_ON_CPU)[0]
    planned = Placement(spec, Hardware("CPU", 1 << 34, 1), nodes=1).need().bytes
    print(f"{shape}: planned {planned:,}, measured {measured:,}")
    assert planned == pytest.approx(measured, rel=0.15)
