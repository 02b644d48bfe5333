import json
import os
import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def no_real_wandb():
    """Also where a test starts no stand-in, W&B's client knows no address beyond this machine."""
    from tests.results.services.loopback import closed_port_url
    from tests.results.services.wandb_stand_in import confined_to

    os.environ.update(confined_to(closed_port_url()))


@pytest.fixture(scope="session", autouse=True)
def warm_process():
    from tests.support.warm import SharedWarmProcess
    from training.launch import local

    local.warm = shared = SharedWarmProcess()
    yield
    shared.close()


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


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """The same for all of xdist's workers, so that what many tests start from is made once."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture
def copied_lab(shared_folder, new_lab):
    """A copy of the folder in which `work` has been done."""
    from filelock import FileLock

    from tests.support.lab import Lab

    def make(name, changes, work):
        original, done = shared_folder / name, shared_folder / f"{name}.done"
        with FileLock(shared_folder / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(original, ignore_errors=True)
                work(Lab(original, changes))
                done.touch()
        lab = new_lab(changes)
        shutil.rmtree(lab.folder)
        shutil.copytree(original, lab.folder, symlinks=True)
        return lab

    return make


@pytest.fixture
def finished_lab(copied_lab):
    """Twelve steps, saved and evaluated at every fourth. Only the last still has its weights."""
    changes = {"checkpoint": {"every_steps": 4, "keep_last": 1}, "evaluation.every_steps": 4}
    lab = copied_lab("finished lab", changes | {"monitor": {"norms_every_steps": 3}}, lambda lab: lab.run())
    lab.run(())  # the copy registers with its store
    return lab


@pytest.fixture
def edit_source(monkeypatch):
    """Has the planner in this process see an edit. Training jobs run it, since they run from the plan's snapshot."""
    from training.plan import code

    source = code.read_source()
    monkeypatch.setattr(code, "read_source", source.copy)

    def edit(name, old=None, new="\nEDITED = True\n"):
        assert old is None or old.encode() in source[name]
        source[name] = source[name].replace(old.encode(), new.encode()) if old else source[name] + new.encode()
        return source

    return edit


@pytest.fixture
def bad_device(tmp_path, monkeypatch):
    """For a lab with the objective of `bad_devices.py`. Called with None, it mends the device."""
    file = tmp_path / "device.json"
    monkeypatch.setenv("TEST_DEVICE", str(file))
    return lambda fault: file.write_text(json.dumps(fault)) if fault else file.unlink()


@pytest.fixture
def on_sound_devices(copied_lab):
    """The results of such a lab after so many steps on one rank."""
    from tests.support import bad_devices

    def make(steps):
        changes = {"train.steps": steps, "evaluation.every_steps": 4, "objective.name": "device.py:loss"}
        return copied_lab(f"sound {steps}", changes, lambda lab: bad_devices.use(lab).run_to_results()).everything()

    return make


@pytest.fixture
def rewarded_lab(copied_lab):
    """A finished GRPO run on one rank."""
    from tests.support.prompts import GRPO, with_prompts

    return copied_lab("rewarded lab", GRPO, lambda lab: with_prompts(lab).run_to_results())


@pytest.fixture
def faults(tmp_path, monkeypatch):
    from tests.support.faults import Faults

    monkeypatch.setenv("TEST_FAULTS", str(tmp_path / "faults"))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "support" / "injected"), prepend=os.pathsep)
    return Faults(tmp_path / "faults")
