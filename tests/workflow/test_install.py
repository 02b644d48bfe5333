"""The wheel holds all that an experiment folder needs."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.support.lab import REPOSITORY

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("arguments", [["-n"], pytest.param(["--config", "train={steps: 2}"], marks=pytest.mark.slow)])
def test_init_from_the_wheel(tmp_path, arguments):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=REPOSITORY, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        packed = set(wheel.namelist())
    for path in (REPOSITORY / "analysis").rglob("*.*"):
        assert path.suffix == ".pyc" or str(path.relative_to(REPOSITORY)) in packed

    def run(*words, folder):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.check_output([sys.executable, "-m", *words], cwd=folder, env=environment, text=True)

    run("training.cli", "init", "study", folder=tmp_path)
    output = run("snakemake", "--profile", "local", "all", *arguments, folder=tmp_path / "study")
    assert ("train main to step" if arguments == ["-n"] else "report.html") in output
