"""A user's file is found, copied and loaded together with the local files that it imports."""

import subprocess
import sys

import pytest

from training.errors import UserError
from training.fingerprint import fingerprint
from training.plan.code import Snapshot
from training.plan.code_changes import LineageChooser
from training.store.store import Store

WAYS = {
    "beside": "import layers\nVALUE = layers.VALUE",
    "relative": "from . import layers\nVALUE = layers.VALUE",
    "rooted": "from my.layers import VALUE",
    "package": "from parts.deep import VALUE",
    "late": "def VALUE():\n    import layers\n    return layers.VALUE",
}
LOAD = """
import sys
from training.settings.user_code import load_definition
for reference in sys.argv[1:]:
    value = load_definition(reference, "")
    print(value() if callable(value) else value)
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.slow
def test_each_way_to_import_finds_the_version_of_its_own_snapshot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {f"my/{way}.py": f"import json, numpy.linalg\n{text}" for way, text in WAYS.items()})
    write(tmp_path, {"my/layers.py": "from common import VALUE", "my/unused.py": "", "numpy/data.txt": ""})
    write(
        tmp_path,
        {
            "parts/__init__.py": "",
            "parts/deep.py": "from .deeper import VALUE",
            "parts/deeper.py": "from common import *",
        },
    )
    references = []
    for version in (1, 2):
        write(tmp_path, {"common.py": f"VALUE = {version}"})
        snapshot = Snapshot(Store(tmp_path / "store"), {f"my/{way}.py" for way in WAYS})
        snapshot.write()
        references += [snapshot.reference(f"my/{way}.py:VALUE") for way in WAYS]
    assert set(snapshot.user_code(["my/beside.py"])[1]) == {"my/layers.py", "common.py"}
    write(tmp_path, {"common.py": "VALUE = 3"})
    loaded = subprocess.run([sys.executable, "-c", LOAD, *references, references[0]], capture_output=True, text=True)
    assert loaded.stdout.split() == list("1111122222" + "1"), loaded.stderr

    write(tmp_path, {"common.py": "VALUE = ("})
    with pytest.raises(UserError, match=r"common\.py:1: "):
        Snapshot(Store(tmp_path / "store"), {"my/beside.py"})


def test_a_run_of_the_first_release_is_kept_until_a_file_that_it_imports_changes(tmp_path):
    code, chooser = {"net.py": "a"}, LineageChooser({}, {})
    released = tmp_path / fingerprint(code)[:10]
    released.mkdir()

    def choose(digest):
        return chooser.choose("main", tmp_path, code, {"layers.py": digest}, "retrain", lambda *_: NothingStored())

    choose("b").write({})
    assert choose("b").lineage == released != choose("c").lineage


class NothingStored:
    def head(self):
        return None
