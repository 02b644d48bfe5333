"""Finds the overrides that change no run. On the command line they are refused, and in a file they get a warning."""

from pathlib import Path

from training.errors import UserError, notify
from training.settings.document import Document
from training.settings.merging import Key
from training.settings.overrides import COMMAND_LINE, Written, written_values
from training.settings.run import Settings

_MAX_WARNINGS = 5
# For a setting that chooses a method: each method's own settings.
_METHODS = {
    ("schedule", "name"): {
        "cosine": ("min_lr", "min_lr_ratio", "decay_until_step", "cosine_from"),
        "linear": ("min_lr", "min_lr_ratio", "decay_until_step"),
        "wsd": ("min_lr", "min_lr_ratio", "cooldown_steps", "cooldown_ratio"),
        "epoch_decay": ("gamma",),
    },
    ("peft", "method"): {"lora": ("rank", "alpha", "dropout", "targets"), "llama_adapter": ("prompt_length", "layers")},
}

Layer = dict[Key, Written]


class Effects:
    def __init__(self, files: Document, last_file: Path, command_line: Document) -> None:
        self._file = f"{last_file}:"
        in_files, typed = (
            {key: each for key, each in written_values(document).items() if key[0] not in ("runs", "sweep")}
            for document in (files, command_line)
        )
        own = {key: each for key, each in in_files.items() if each.place.startswith(self._file)}
        self._inherited = {key: each for key, each in in_files.items() if key not in own}
        self._shared = [own, typed]
        # By an override's place, key and value: why it has had no effect so far. None once it has had one.
        self._reasons: dict[tuple[str, Key, str], str | None] = {}

    def see(self, overrides: list[Document], merged: Document, settings: Settings) -> None:
        """`overrides` are those of one run and of its place in the sweep, and the other two what came of them."""
        layers = [self._inherited, *self._shared, *map(written_values, overrides)]
        for depth, layer in enumerate(layers[1:], 1):
            for key, written in layer.items():
                identity = (written.place, key, repr(written.value))
                if self._reasons.get(identity, "unseen") is None or key[0] == "from":
                    continue
                if winner := _winner(key, written, layers[depth + 1 :], merged):
                    # A file may hold a default that its own runs replace, and the command line may replace anything.
                    is_meant = depth == 1 and winner.startswith((self._file, COMMAND_LINE))
                    reason = None if is_meant else f"{winner} replaces it"
                else:  # a file may hold the settings of a method that the command line or another file will choose
                    reason = _other_method(key, layer, settings) if depth > 1 else None
                self._reasons[identity] = reason

    def report(self) -> None:
        warnings = []
        for (place, key, _), reason in self._reasons.items():
            if reason:
                warnings.append(f"{place}: {'.'.join(key)}: has no effect, because {reason}")
                if place == COMMAND_LINE:
                    raise UserError(warnings[-1])
        for warning in list(dict.fromkeys(warnings))[:_MAX_WARNINGS]:
            notify(f"warning: {warning}")


def _winner(key: Key, written: Written, later: list[Layer], merged: Document) -> str | None:
    """The place of what stands in the run in place of this value."""
    for layer in reversed(later):
        for each in layer.values():
            if key[: len(each.replaces)] == each.replaces and each.value != {}:
                return each.place
    if written.value in (None, {}) or merged.get(key) == written.value:
        return None
    rivals = [each.place for layer in later for other, each in layer.items() if other[0] == key[0]]
    return rivals[-1] if rivals else merged.place(key)


def _other_method(key: Key, layer: Layer, settings: Settings) -> str | None:
    for chooser, methods in _METHODS.items():
        is_of_a_method = key[0] == chooser[0] and any(key[-1] in own for own in methods.values())
        if is_of_a_method and chooser not in layer and layer[key].value is not None:
            method = getattr(getattr(settings, chooser[0]), chooser[1])
            if key[-1] not in methods.get(method, ()):
                return f"{'.'.join(chooser)} is {method}"
    return None
