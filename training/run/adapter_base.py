"""An adapter names its base by a path. Where the export brings a base of its own, each copy has to name its own one."""

from pathlib import Path

from training.store.entries import SEAL, seal
from training.store.files import read_json, write_json

OWN_BASE, ADAPTER_CONFIG, BASE_KEY = "base", "adapter_config.json", "base_model_name_or_path"


def point_to_own_base(export: Path) -> None:
    if (export / OWN_BASE).is_dir() and (config := read_json(export / ADAPTER_CONFIG)):
        write_json(export / ADAPTER_CONFIG, config | {BASE_KEY: str(export.absolute() / OWN_BASE)})
        if (export / SEAL).exists():
            seal(export)
