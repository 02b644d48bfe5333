"""What the model needs to know about the tokenizer."""

from dataclasses import dataclass
from pathlib import Path

from training.settings.resolved import EngineSpec
from training.store.files import read_json

ROLES = ("bos", "eos", "pad")


@dataclass(frozen=True)
class Vocabulary:
    size: int
    bos: int | None
    eos: int | None
    pad: int | None

    def special_ids(self) -> dict[str, int | None]:
        # Models freeze the pad token's embedding at zero, which must not happen to a token that occurs in the text.
        pad = None if self.pad in (self.bos, self.eos) else self.pad
        return {"bos_token_id": self.bos, "eos_token_id": self.eos, "pad_token_id": pad}


def read_vocabulary(folder: str) -> Vocabulary:
    """Reads the JSON files where they say enough, because importing transformers' tokenizers slows every start."""
    config = read_json(Path(folder, "tokenizer_config.json"), {})
    tokenizer = read_json(Path(folder, "tokenizer.json"))
    names = [config.get(f"{role}_token") for role in ROLES]
    if tokenizer and config.get("eos_token") and isinstance(tokenizer["model"].get("vocab"), dict):
        ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
        if all(name is None or (isinstance(name, str) and name in ids) for name in names):
            return Vocabulary(max(ids.values()) + 1, *(ids.get(name) for name in names))

    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(folder)
    return Vocabulary(max(loaded.get_vocab().values()) + 1, *(getattr(loaded, f"{role}_token_id") for role in ROLES))


def new_token_ids(spec: EngineSpec) -> list[int]:
    """Under an adapter: the tokens beyond the base's embedding, and the added ones that it may not know."""
    if not (spec.peft and spec.pretrained and (spec.has_own_tokenizer or spec.own_templates)):
        return []
    config = read_json(Path(spec.pretrained, "config.json"), {})
    config, size = config | (config.get("text_config") or {}), read_vocabulary(spec.tokenizer).size
    roles = [config.get(f"{role}_token_id") for role in ROLES]
    known = {number for ids in roles for number in (ids if isinstance(ids, list) else [ids])}
    added = {
        token["id"]
        for token in read_json(Path(spec.tokenizer, "tokenizer.json"), {}).get("added_tokens", [])
        if spec.has_own_tokenizer or any(token["content"] in template for template in spec.own_templates)
    }
    return sorted(added - known | set(range(config.get("vocab_size", size), size)))
