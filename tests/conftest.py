import os
from pathlib import Path

import pytest


@pytest.fixture
def new_lab(tmp_path):
    from tests.support.lab import Lab

    labs = []

    def make(changes=None, **options):
        labs.append(Lab(tmp_path / f"lab {len(labs)}", changes, **options))  # a space, as users' folders have
        return labs[-1]

    yield make
    for lab in labs:
        lab.close()


@pytest.fixture
def faults(tmp_path, monkeypatch):
    from tests.support.faults import Faults

    monkeypatch.setenv("TEST_FAULTS", str(tmp_path / "faults"))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "support" / "injected"), prepend=os.pathsep)
    return Faults(tmp_path / "faults")
