"""Which of a folder's files belong to which split, by the rules of Hugging Face's `datasets`.

That library takes seconds to import, which every plan would wait for.
"""

import re
from collections import defaultdict
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import yaml

from training.errors import UserError
from training.settings.data import Source
from training.store.files import read_json

WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_APART = "[-._ 0-9]"
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*")

Splits = dict[str, list[Path]]


def files_of_split(key: str, source: Source, folder: Path, files: list[Path]) -> list[Path]:
    """Of the data files below a folder, those that the source means."""
    names = {file: file.relative_to(folder).as_posix() for file in files if not _is_cached(file)}
    if source.split == "all":
        return list(names)
    splits = _saved(folder, names) or _declared(key, folder, names) or _sharded(names) or _named(key, source, names)
    if not splits and source.split in (None, "train"):
        return list(names)
    wanted = source.split or (source.role if len(splits) > 1 else next(iter(splits)))
    if wanted not in splits:
        found = f"It has {', '.join(splits)}. Set `split` to one of them, or" if splits else "It has none. Set `split`"
        raise UserError(f"{key}: {folder} has no split {wanted}. {found} to all")
    return splits[wanted]


def _is_cached(file: Path) -> bool:
    """What `map` leaves beside a saved data set."""
    return file.suffix == ".arrow" and file.name.startswith("cache-") and file.with_name("state.json").exists()


def _saved(folder: Path, names: dict[Path, str]) -> Splits:
    splits = read_json(folder / "dataset_dict.json", {}).get("splits", [])
    return {split: [file for file, name in names.items() if name.startswith(f"{split}/")] for split in splits}


def _declared(key: str, folder: Path, names: dict[Path, str]) -> Splits:
    """The splits that the header of README.md lists."""
    card = (folder / "README.md").read_text("utf-8-sig", errors="replace") if (folder / "README.md").is_file() else ""
    try:
        header = yaml.safe_load(found[1]) if (found := re.match(r"\s*---\s*\n(.*?)\n---", card, re.DOTALL)) else None
    except yaml.YAMLError as error:
        raise UserError(f"{key}: the header of {folder / 'README.md'} is not valid YAML: {error}") from None
    if not (configs := isinstance(header, dict) and header.get("configs")):
        return {}
    default = [each for each in configs if len(configs) == 1 or each.get("default") or each["config_name"] == "default"]
    if not default:
        subsets = ", ".join(str(each["config_name"]) for each in configs)
        raise UserError(f"{key}: the data set has the subsets {subsets}. Set it to the folder of the one that you mean")
    below = f"{default[0]['data_dir'].strip('/')}/" if default[0].get("data_dir") else ""
    entries: Any = default[0].get("data_files") or (below and "*")
    if isinstance(entries, str) or not all(isinstance(entry, dict) for entry in entries):
        entries = [{"split": "train", "path": entries}] if entries else []
    splits = {}
    for entry in entries:
        paths = [entry["path"]] if isinstance(entry["path"], str) else entry["path"]
        patterns = [below + path.removeprefix("./").replace("**/", "*") for path in paths]
        splits[entry["split"]] = [file for file, name in names.items() if any(fnmatch(name, each) for each in patterns)]
    if below and not default[0].get("data_files"):
        return _by_words({file: names[file].removeprefix(below) for file in splits["train"]}) or splits
    return splits


def _sharded(names: dict[Path, str]) -> Splits:
    splits = defaultdict(list)
    for file, name in names.items():
        if found := _SHARD.fullmatch(name):
            splits[found[1]].append(file)
    return splits


def _named(key: str, source: Source, names: dict[Path, str]) -> Splits:
    """By words in the names, but only if every file has one. `datasets` would take "train-robbery.txt" alone."""
    splits = _by_words(names)
    others = names.keys() - {file for files in splits.values() for file in files}
    if not others or source.split:
        return splits
    just_the_word = re.compile(rf"(^|/)({WORDS['validation']}|{WORDS['test']}){_APART}*(of{_APART}+)?([./]|$)")
    held = splits.get("validation", []) + splits.get("test", [])
    suspect = next((file for file in held if just_the_word.search(names[file].lower())), None)
    if suspect and source.role == "train":
        raise UserError(
            f"{key}: {suspect} looks like held-out data, and {min(others)} belongs to no split. Name the files to "
            "train on, or set `split: all` to take every one"
        )
    return {}


def _by_words(names: dict[Path, str]) -> Splits:
    """Looks for `WORDS` in the names of folders or, if none has one, in those of files."""
    for place in (r"(^|/|{apart})({words})({apart}[^/]*)?/", r"(^|/|{apart})({words}){apart}[^/]*$"):
        patterns = {split: re.compile(place.format(apart=_APART, words=words)) for split, words in WORDS.items()}
        found = {split: [file for file in names if patterns[split].search(names[file].lower())] for split in WORDS}
        if any(found.values()):
            return {split: files for split, files in found.items() if files}
    return {}
