"""The lock vouches for the source as it is. test_release.py is what gives it the right to."""

import json
import tomllib

import pytest

from training.plan.code import ROOT, read_source
from training.plan.numerics import LOCK_FILE, PACKAGES, code_name, file_digests, identify, lock_for

LOCK = json.loads((ROOT / LOCK_FILE).read_text())


def names(source):
    return {result: code_name(code) for result, code in identify(source, file_digests(source)).items()}


def test_the_lock_is_current():
    assert lock_for(read_source()) == LOCK, "python -m training.plan.lock"


def test_each_version_has_a_release_to_be_held_against():
    assert LOCK["versions"] == dict.fromkeys(PACKAGES, 1), "a new version needs its own reference in test_release.py"


def test_every_package_between_the_trainer_and_the_store_is_in_the_lock():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    [layers] = [each["layers"] for each in contracts if "layers" in each]
    closed = tuple(f"training/{name}/" for name in layers[layers.index("trainer") + 1 : layers.index("store")])
    source = read_source()
    unlocked = {name for name in source.keys() - file_digests(source).keys() if name.startswith(closed)}
    assert {name for name in unlocked if not name.endswith("__init__.py")} == {"training/data/batch_text.py"}


@pytest.mark.slow
def test_an_edit_or_a_new_version_renames_only_its_own_results():
    source = read_source()
    before = names(source)
    for changes, expected in [
        (
            {"training/engine/loop/schedule.py": source["training/engine/loop/schedule.py"].replace(b"math.pi", b"3")},
            {"weights"},
        ),
        ({"training/engine/loop/tensors.py": source["training/engine/loop/tensors.py"] + b"EDITED = 1"}, {"weights"}),
        ({"training/data/batches/sizes.py": b""}, {"weights"}),
        ({"training/engine/loop/rollback.py": b""}, {"weights"}),
        ({"training/data/reading/formats.py": b""}, {"tokens"}),
        ({"training/trainer/flops.py": b"", "training/trainer/rollback/account.py": b""}, set()),
        ({"training/model/new_file.py": b"EDITED = 1"}, {"weights"}),
        ({"training/evaluation/unsharded/weights.py": b""}, {"evaluation", "export"}),
        (
            {
                "training/trainer/watch.py": b"",
                "training/engine/engine.py": source["training/engine/engine.py"] + b"# x",
            },
            set(),
        ),
        ({LOCK_FILE: json.dumps(LOCK | {"versions": LOCK["versions"] | {"tokens": 2}}).encode()}, {"tokens"}),
    ]:
        assert {result for result, name in names(source | changes).items() if name != before[result]} == expected
