"""A run's model from its settings alone: before any data is read, a tokenizer trained or a weight downloaded."""

from functools import partial
from pathlib import Path

from training.fingerprint import fingerprint
from training.hub_patience import not_on_the_hub, patiently
from training.plan.inputs import TOKENIZER_FILES, local_folder
from training.settings.resolved import EngineSpec
from training.settings.run import Settings
from training.store.files import read_json, write_json
from training.store.store import Store


def sketch_engine(settings: Settings, store: Store, scratch: Path) -> EngineSpec:
    model, tokenizer = settings.model, settings.tokenizer
    pretrained = _small_files(store, "model.pretrained", model.pretrained, model.revision) if model.pretrained else None
    if tokenizer and tokenizer.train:
        words = _blank_tokenizer(scratch, tokenizer.train.vocab_size)
    elif tokenizer and tokenizer.pretrained and "vocab_size" not in model.settings:
        words = _small_files(store, "tokenizer.pretrained", tokenizer.pretrained, tokenizer.revision)
    elif pretrained and any(pretrained.glob("tokenizer*")):
        words = pretrained
    else:  # the model's own settings give the embedding's size
        words = _blank_tokenizer(scratch, 1)
    name, revision = settings.objective.teacher, settings.objective.teacher_revision
    teacher = _small_files(store, "objective.teacher", name, revision) if name else None
    return EngineSpec.of(settings, words, pretrained, teacher)


def _blank_tokenizer(scratch: Path, size: int) -> Path:
    """Has a size and an end token, which is all that a model asks of it."""
    folder = scratch / f"tokenizer-{size}"
    write_json(folder / "tokenizer.json", {"model": {"vocab": {"</s>": size - 1}}, "added_tokens": []})
    write_json(folder / "tokenizer_config.json", {"eos_token": "</s>"})
    return folder


def _small_files(store: Store, setting: str, name: str, revision: str | None) -> Path:
    """A folder with the config and the tokenizer: the user's, the store's download, or one in the Hub's cache."""
    if folder := local_folder(setting, name):
        return folder
    key = fingerprint("model", name, revision)
    if store.holds(folder := store.entry("downloads", key, fingerprint(TOKENIZER_FILES)[:10])):
        return folder
    from huggingface_hub import snapshot_download

    commit = read_json(store.commit_file(key), {}).get("commit", revision)
    try:
        only = {"allow_patterns": TOKENIZER_FILES, "ignore_patterns": ["*/*"]}
        return Path(patiently(partial(snapshot_download, name, revision=commit, **only)))
    except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
        raise not_on_the_hub(setting, name, error) from None
