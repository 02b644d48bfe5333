import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

import pytest
from pydantic import ValidationError

from training.settings.data import Data, Source

SOURCES = {name: {"path": f"{name}.txt"} for name in "cab"}


def test_default_mixture_is_what_is_not_evaluated():
    assert Data(sources=SOURCES, validation=["b"]).training_sources() == ["a", "c"]
    assert Data(sources=SOURCES, mixture={"a": 0, "b": 2}).training_sources() == ["b"]
    assert Data(sources=SOURCES, mixture="c").training_sources() == ["c"]


def test_megatron_string_becomes_sources_once():
    data = Data(mixture="519177757 ja/wiki 3 en/wiki 1 ja/wiki", validation="1 ja/wiki", test="held.bin")
    assert data.mixture == {"wiki": 519177758, "wiki-2": 3}
    assert (data.validation, data.test, data.repeated_prefixes) == (["wiki"], ["held"], ["ja/wiki"])
    assert data.sources["wiki-2"] == Source(path="en/wiki", format="megatron")
    assert Data.model_validate(data.model_dump(mode="json")) == data


def test_skips_are_merged():
    assert Data(sources=SOURCES, skip_steps=[9, [2, 5], 3, 6, [20, 21]]).skipped() == [(2, 6), (9, 9), (20, 21)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mixture": ["d"]}, "names 'd'"),
        ({"mixture": "1 x 2"}, "WEIGHT PREFIX"),
        ({"validation": ["a", "a"]}, "twice"),
        ({"validation": ["a", "b", "c"]}, "no source is left"),
        ({"skip_steps": [[5, 2]]}, "ends before"),
        ({"sources": {"a": {}}}, "needs a `path`"),
        ({"sources": {"a": {"path": "x", "completion": "{a}"}}}, "go together"),
        ({"sources": {"a": {"path": "x", "prompt": "{q}", "completion": "answer"}}}, "names no field"),
        ({"sources": {"a": {"path": "x", "prompt": '{"q": 1}', "completion": "{a}"}}}, "literal ones"),
        ({"sources": {"a": {"path": "x", "encoding": "klingon"}}}, "unknown encoding"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(ValidationError, match=message):
        Data(**{"sources": SOURCES, **settings})


@pytest.mark.parametrize("path", [None, "data", "./data/", "data/*.parquet", "data/**/*.parquet"])
def test_download_patterns_cover_the_path(path):
    patterns = Source(dataset="org/set", path=path).patterns()
    assert any(fnmatch("data/train.parquet", pattern) for pattern in patterns)
    assert any(fnmatch("other/train.parquet", pattern) for pattern in patterns) == (path is None)


@pytest.mark.parametrize(
    ("modules", "heavy"),
    [
        ("training.data.reading.pieces, training.settings.resolved", "numpy"),
        ("training.trainer.preflight.data, training.data.tokenizing.tokenize", "transformers"),
    ],
)
def test_imports_stay_light(modules, heavy):
    code = f"import sys, {modules}; sys.exit(bool({{'torch', 'pyarrow', '{heavy}'}} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])
