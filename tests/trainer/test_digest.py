"""The digest of the weights: what it notices, and where users meet it."""

import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.ranks import on_ranks
from tests.support.lab import Lab, wait_until
from training.engine.optim.sharded import local
from training.launch import jobs
from training.plan.actions import PREPARATION
from training.trainer.digest import WeightsDigest, as_integers

pytestmark = pytest.mark.slow

FLIPPING = """
import itertools, os, torch
from torch.optim.optimizer import register_optimizer_step_post_hook

class Net(torch.nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.embed, self.out = torch.nn.Embedding(999, 8), torch.nn.Linear(8, vocab_size)

    def forward(self, input_ids):
        return self.out(self.embed(input_ids))

def flip(optimizer, *_, steps=itertools.count(1)):
    if next(steps) == int(os.getenv("FLIP_AT_STEP", 0)):
        [table] = (weight for group in optimizer.param_groups for weight in group["params"] if len(weight) == 999)
        table.view(torch.int32)[-1, 0] ^= 1  # in a row that no token has, so that no loss shows it

if "FLIP_AT_STEP" in os.environ:
    register_optimizer_step_post_hook(flip)
"""


def digests_with_flips(dtype, replicas):
    """The digest as it is, and with each of some bits flipped. Two rows are too few for three ranks."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 2), nn.Conv1d(3, 11, 2).requires_grad_(False)).to(dtype)
    shapes = [parameter.shape for parameter in model.parameters()]
    shards = dist.get_world_size() // replicas
    fully_shard(model, mesh=init_device_mesh("cpu", (replicas, shards), mesh_dim_names=("replica", "shard")))
    digest, pick = WeightsDigest(model, torch.device("cpu")), random.Random(1)
    found = [str(digest.take())]
    for bit in range(8 * dtype.itemsize):
        for shape, parameter in zip(shapes, model.parameters(), strict=True):
            owner, row = divmod(pick.randrange(shape[0]), -(-shape[0] // shards))
            column = pick.randrange(shape[1:].numel())
            for _ in range(2):  # and back
                if owner == dist.get_rank() % shards:
                    words = as_integers(local(parameter))
                    words.view(len(words), -1)[row, column] ^= torch.ones((), dtype=words.dtype) << bit
                found.append(str(digest.take()))
    return found


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_flipped_bit_changes_it_alike_on_any_ranks(dtype):
    [alone] = on_ranks(1, digests_with_flips, dtype, 1)
    assert set(alone[::2]) == {alone[0]} and alone[0] not in alone[1::2]
    assert len(alone[1::2]) == 6 * 8 * dtype.itemsize
    assert on_ranks(3, digests_with_flips, dtype, 1) + on_ranks(2, digests_with_flips, dtype, 2) == [alone] * 5


def test_verify_and_diff_place_a_flipped_bit_that_audits_miss(new_lab, monkeypatch, capsys):
    own = {"model": {"architecture": "net.py:Net"}, "audit.every_steps": 4}
    lab, sound = new_lab(own), new_lab(own)
    for each in (lab, sound):
        (each.folder / "net.py").write_text(FLIPPING)
        each.run(PREPARATION)
    sound.run_to_results()
    with monkeypatch.context() as flipped:
        flipped.setenv("FLIP_AT_STEP", "6")
        job = lab.start_job().job
    wait_until(lambda: not jobs.is_alive(job), "the run's end")
    lab.run_to_results()
    assert lab.manifest()["audits"] == {"passed": 3, "faults": []}
    assert lab.outcome()[2] == sound.outcome()[2] and lab.outcome()[0] != sound.outcome()[0]

    capsys.readouterr()
    assert lab.samerun("verify", "--to", "5", "--ranks", "2") == 0
    assert lab.samerun("verify", "--to", "7") == 1
    assert "the first difference is at step 6\n  digest: recorded" in capsys.readouterr().out
    assert lab.samerun("diff", "main", str(sound.results / "runs/main")) == 0
    assert "agree up to step 5 and part at step 6" in capsys.readouterr().out

    assert "step 6 came out with other bits" in lab.samerun("export", "--step", "9", "-o", "nine")
    assert not (lab.folder / "nine").exists() and lab.kept() == {12: True}


def test_a_run_has_the_same_digests_on_other_ranks(copied_lab, new_lab):
    alone = copied_lab("undisturbed 12", {}, Lab.run_to_results)
    lab = new_lab({"resources.devices_per_node": 3, "train.ema": 0.9})
    lab.run_to_results()
    digests = [[row["digest"] for row in each.table("metrics.csv")] for each in (alone, lab)]
    assert digests[0] == digests[1] and len(set(digests[0])) == 12
