import subprocess
import sys

import pytest

from tests.support.lab import REPOSITORY

pytestmark = pytest.mark.slow


def test_a_few_random_kills():
    command = [sys.executable, "-m", "benchmarks.chaos", "--kills", "3", "--seed", "1"]
    assert "The same weights" in subprocess.check_output(command, cwd=REPOSITORY, text=True)
