"""The trainer without Snakemake or a launcher, on the CPU and on whatever GPUs there are."""

import subprocess
import sys

import pytest
import torch

pytestmark = pytest.mark.slow

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])])
def test_a_run_begun_by_torchrun_ends_as_an_undisturbed_one(new_lab, capsys, device):
    lab, undisturbed = (new_lab({"resources.device": device}) for _ in range(2))
    lab.set({"train.steps": 5})
    assert lab.samerun("prepare") == 0
    run_file = capsys.readouterr().out.splitlines()[-1]
    ranks = 2 if device == "cpu" else min(torch.cuda.device_count(), 2)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, f"--nproc-per-node={ranks}", "-m", "training.trainer", run_file], check=True)

    lab.set({"train.steps": 12})
    lab.run_to_results()
    undisturbed.run_to_results()
    assert [(a["ranks"], a["last_step"]) for a in lab.manifest()["allocations"]] == [(ranks, 5), (1, 12)]
    assert lab.outcome() == undisturbed.outcome()
