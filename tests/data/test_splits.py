"""A folder with splits gives the files that `datasets` would give."""

import pytest

from training.data.reading.files import source_files
from training.errors import UserError
from training.settings.data import Data, Source

CARD = """---
configs:
- {config_name: other, data_files: "b/*"}
- config_name: main
  default: true
  data_files: [{split: train, path: "a/one*"}, {split: test, path: [a/two.jsonl, a/three.jsonl]}]
---
"""
LAYOUTS = {
    "shards": ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl", "data/test-00000-of-00001.jsonl"],
    "own names": ["data/train-00000-of-00001.jsonl", "data/hard-00000-of-00001.jsonl"],
    "files": ["my_train_0.jsonl", "my_train_1.jsonl", "dev.jsonl", "eval.jsonl"],
    "folders": ["data/training/a.jsonl", "data/training/test.jsonl", "data/val/a.jsonl"],
    "none": ["contest.jsonl", "more/constraint.jsonl"],
    "card": ["a/one.jsonl", "a/two.jsonl", "a/three.jsonl", "b/train.jsonl", "README.md"],
}


def write(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(CARD if name == "README.md" else f'{{"text": "{name}"}}\n')


def chosen(folder, path=".", **source):
    return sorted(
        file.relative_to(folder).as_posix() for file in source_files("a", Source(path=path, **source), folder)
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_split_has_the_files_that_datasets_reads(tmp_path, layout):
    datasets = pytest.importorskip("datasets")
    write(folder := tmp_path / "set", LAYOUTS[layout])
    loaded = datasets.load_dataset(str(folder), cache_dir=str(tmp_path / "cache"))
    assert {split: chosen(folder, split=split) for split in loaded} == {
        split: sorted(loaded[split]["text"]) for split in loaded
    }
    assert chosen(folder) == sorted(loaded["train"]["text"])


def test_a_saved_dataset_dict_gives_each_source_the_split_that_it_is_for(tmp_path):
    datasets = pytest.importorskip("datasets")
    parts = {split: datasets.Dataset.from_dict({"text": [split]}) for split in ("train", "validation", "test")}
    datasets.DatasetDict(parts).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: row | {"more": 1})  # leaves a cache beside each split
    data = Data(sources={name: {"path": "."} for name in "abc"}, validation=["b"], test=["c"])
    found = [
        [file.parent.name for file in source_files(name, source, tmp_path)] for name, source in data.sources.items()
    ]
    assert found == [["train"], ["validation"], ["test"]]


def test_a_title_is_no_split_and_what_is_ambiguous_is_refused(tmp_path):
    write(tmp_path, books := ["emma.txt", "the-great-train-robbery.txt", "the-test-of-time.txt"])
    assert chosen(tmp_path) == books
    with pytest.raises(UserError, match="has no split validation"):
        chosen(tmp_path, split="validation")
    write(tmp_path, ["test.txt"])
    for path in (".", "*.txt"):
        with pytest.raises(UserError, match=r"test.txt looks like held-out data.*`split: all`"):
            chosen(tmp_path, path)
    assert len(chosen(tmp_path, split="all")) == 4
