"""The names of the tensors in a pretrained model's files, read from their headers alone."""

import json
import re
from pathlib import Path

from training.store.files import read_json

LONGEST_HEADER = 100_000_000
_WRAPPER = re.compile(r"^(module|base_model\.model|model\.model)\.|_orig_mod\.|_wrapped_module\.")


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
