"""`make bench-gpu`'s main job, tiny and on the CPU, without the packages that a stock GPU image lacks."""

import os
import subprocess
import sys

import pytest

from tests.support.lab import REPOSITORY

pytestmark = pytest.mark.slow

MISSING = ("snakemake", "submitit", "gigatoken", "plotly", "wandb")


def test_the_main_job_needs_no_more_than_such_an_image_has(tmp_path):
    for name in MISSING:
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    variables = {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(REPOSITORY)]), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "benchmarks.main_job", "--tiny"]
    printed = subprocess.check_output(command, env=os.environ | variables, text=True)
    assert "killed; it goes on from step" in printed and printed.endswith("One hash.\n")
