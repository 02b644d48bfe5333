"""What becomes of earlier settings when later ones are laid over them. docs/settings.md lists the rules."""

from typing import Any

from training.settings.schedule import ALTERNATIVES
from training.settings.user_code import file_of

Key = tuple[str, ...]

FORMULA = "$formula"
LENGTHS = ("steps", "epochs", "tokens", "tokens_per_parameter", "flops")
_SECTIONS_OF_ENTRIES = (("runs",), ("sweep",), ("data", "sources"), ("monitor", "probes"))
# An override that switches between these alternatives replaces the section.
_EXCLUSIVE: dict[Key, Key] = {("tokenizer",): ("pretrained", "train"), ("model",): ("pretrained", "architecture")}


class NoOverrides(dict[str, Any]):
    """A run's name with nothing after it. Unlike `null` it keeps the run, and unlike `{}` it inherits no overrides."""


def is_formula(value: Any) -> bool:
    return isinstance(value, dict) and FORMULA in value


def merges(key: Key, value: Any) -> bool:
    """Whether the value is a section, and not a single value that is only written like one."""
    is_table = key == ("data", "mixture") or ".".join(key).endswith("train.batch_ramp")
    return isinstance(value, dict) and not (is_table or is_formula(value) or isinstance(value, NoOverrides))


def holds_entries(section: Key) -> bool:
    """Whether the user chooses the section's keys, and can remove one with `null`."""
    return section in _SECTIONS_OF_ENTRIES or section[:-1] == ("sweep",)


def merge_values(earlier: dict[str, Any], later: dict[str, Any], section: Key = ()) -> None:
    kinds = _EXCLUSIVE.get(section, ())
    if any(later.get(kind) for kind in kinds) and not any(later.get(kind) and earlier.get(kind) for kind in kinds):
        earlier.clear()
    if section == ("objective",) and later.get("name") not in (None, earlier.get("name", "cross_entropy")):
        earlier.clear()  # each objective has keys of its own
    if section == ("model",) and "settings" in later and _changes_to_own_class(earlier, later):
        earlier.pop("settings", None)  # the class knows nothing of another architecture's keys
    give_way(earlier, later, section)
    for name, value in later.items():
        key = (*section, name)
        if value is None and name in earlier and holds_entries(section):
            del earlier[name]
        elif merges(key, value) and merges(key, earlier.get(name)):
            merge_values(earlier[name], value, key)
        else:
            earlier[name] = value


def _changes_to_own_class(earlier: dict[str, Any], later: dict[str, Any]) -> bool:
    return bool(file_of(str(later.get("architecture"))) and not file_of(str(earlier.get("architecture"))))


def give_way(earlier: dict[str, Any], later: dict[str, Any], section: Key) -> None:
    """Removes the earlier settings that the later ones say in another way, as `warmup_steps` does `warmup_ratio`."""
    for name in [name for name, value in later.items() if value is not None and earlier.get(name) is None]:
        for rival in _rivals(section, name):
            if rival not in later:
                earlier.pop(rival, None)
    if section == ("train",) and later.get("batch_ramp") and "global_batch_size" not in later:
        earlier.pop("global_batch_size", None)  # the ramp's last size takes its place


def _rivals(section: Key, name: str) -> Key:
    if section == ("schedule",):
        return next((pair for pair in ALTERNATIVES if name in pair), ())
    return LENGTHS if section == ("train",) and name in LENGTHS else ()
