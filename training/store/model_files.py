"""The files in a model's folder, without loading any tensor."""

import json
import re
from pathlib import Path

from training.store.entries import SEAL, seal
from training.store.files import read_json, write_json

LONGEST_HEADER = 100_000_000
_WRAPPER = re.compile(r"^(module|base_model\.model|model\.model)\.|_orig_mod\.|_wrapped_module\.")


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that transformers would read."""
    if (single := folder / "model.safetensors").exists():
        return [single]
    index = read_json(folder / "model.safetensors.index.json", {})
    return [folder / name for name in sorted(set(index.get("weight_map", {}).values()))]


def tensor_names(folder: str) -> list[str]:
    """Empty for files of another kind, and for damaged ones."""
    if index := read_json(Path(folder, "model.safetensors.index.json")):
        return list(index.get("weight_map", {}))
    try:
        with Path(folder, "model.safetensors").open("rb") as file:
            header = file.read(min(int.from_bytes(file.read(8), "little"), LONGEST_HEADER))
        return [name for name in json.loads(header) if name != "__metadata__"]
    except (FileNotFoundError, ValueError):
        return []


def has_wrapped_names(folder: str | None) -> bool:
    """As when a model is saved inside torch.compile, DDP, FSDP or peft."""
    return any(map(_WRAPPER.search, tensor_names(folder))) if folder else False


OWN_BASE, ADAPTER_CONFIG, BASE_KEY = "base", "adapter_config.json", "base_model_name_or_path"


def point_to_own_base(export: Path) -> None:
    """An adapter names its base by a path, so each copy of an export that brings its base has to name its own."""
    if (export / OWN_BASE).is_dir() and (config := read_json(export / ADAPTER_CONFIG)):
        write_json(export / ADAPTER_CONFIG, config | {BASE_KEY: str(export.absolute() / OWN_BASE)})
        if (export / SEAL).exists():
            seal(export)
