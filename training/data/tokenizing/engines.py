"""Text to ids, with a special token's spelling taken as text: by `tokenizers`, or much faster by gigatoken."""

import json
import unicodedata
from functools import cache
from typing import Any

import numpy as np
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

from training.data.tokenizing.pipeline import Pipeline

Encoded = tuple[np.ndarray, np.ndarray]  # All ids in a row, and how many belong to each text.

SAMPLES_PER_BATCH = 2
SAMPLE_CHARACTERS = 1000
# gigatoken remembers every word that it has seen. Starting afresh now and then bounds its memory.
RESTART_CHARACTERS = 200_000_000
AWKWARD_TEXT = " It's  12345\t'll\r\n\x0c e\u0301 \u00e9\u00a0\ufb01 \u4e2d\u6587 \U0001f600\u2028 DON'T\n\n   x=-1 "


class EnginesDisagree(Exception):
    """The fast engine gave other ids than the reference."""


def _in_a_row(sequences: list[Any]) -> Encoded:
    ids = np.concatenate([np.asarray(sequence, np.uint32) for sequence in sequences])
    return ids, np.array([len(sequence) for sequence in sequences], np.int64)


class ReferenceEngine:
    name = "tokenizers"

    def __init__(self, pipeline: Pipeline, *, control: bool = False) -> None:
        """With `control`, a special token's spelling is that token."""
        self.control = control
        parts = json.loads(pipeline.backend)
        self.spellings = [token["content"] for token in parts["added_tokens"]]
        self._by_id = {token["id"]: token["content"] for token in parts["added_tokens"]}
        self.is_byte_level = "ByteLevel" in json.dumps(parts["pre_tokenizer"]) and parts["model"]["type"] == "BPE"
        is_respelled = parts["model"]["type"] == "Unigram" and not control
        if is_respelled:
            _respell_special_pieces(parts)
        self.tokenizer = Tokenizer.from_str(json.dumps(parts) if is_respelled else pipeline.backend)
        self.tokenizer.encode_special_tokens = not control
        self.id_limit = max(self.tokenizer.get_vocab().values()) + 1

    def spelling(self, token: int) -> str:
        return self._by_id.get(token) or str(self.tokenizer.id_to_token(token))

    def ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text).ids

    def encode(self, texts: list[str]) -> Encoded:
        return _in_a_row([encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts)])


def _respell_special_pieces(parts: dict[str, Any]) -> None:
    """A Unigram model would find `</s>` in a text as an ordinary piece. No piece with a space is ever found."""
    vocabulary = parts["model"]["vocab"]
    for token in parts["added_tokens"]:
        if token["special"] and token["id"] < len(vocabulary):
            token["content"] = vocabulary[token["id"]][0] = f"special {token['content']}"


class FastEngine:
    """Compares a sample of every batch with the reference, and leaves it the texts on which they may differ."""

    name = "gigatoken"

    def __init__(self, pipeline: Pipeline, reference: ReferenceEngine) -> None:
        self.reference = reference
        parts = json.loads(pipeline.backend)
        parts["added_tokens"] = [token for token in parts["added_tokens"] if reference.control or not token["special"]]
        if reference.is_byte_level:
            # gigatoken insists on all 256 bytes. Those that are missing get ids that mark a text for the reference.
            missing = sorted(set(ByteLevel.alphabet()) - parts["model"]["vocab"].keys())
            parts["model"]["vocab"].update({byte: reference.id_limit + index for index, byte in enumerate(missing)})
        self.definition = json.dumps(parts)
        self._start()
        for text in (AWKWARD_TEXT, "Word", "a " + " b".join(reference.spellings[-1000:])):
            self._compare(text, self.tokenizer.encode(text))

    def encode(self, texts: list[str]) -> Encoded:
        if self.characters > RESTART_CHARACTERS:
            del self.tokenizer
            self._start()
        self.characters += sum(map(len, texts))
        sequences = [self._ids(text) for text in texts]
        for index in range(0, len(texts), -(-len(texts) // SAMPLES_PER_BATCH)):
            excerpt = texts[index][:SAMPLE_CHARACTERS]
            self._compare(excerpt, sequences[index] if excerpt == texts[index] else self._ids(excerpt))
        ids, lengths = _in_a_row(sequences)
        marked = np.flatnonzero(ids >= self.reference.id_limit)
        for index in np.unique(np.searchsorted(lengths.cumsum(), marked, side="right")):
            sequences[index] = self.reference.ids(texts[index])
        return _in_a_row(sequences) if len(marked) else (ids, lengths)

    def _start(self) -> None:
        import gigatoken

        self.tokenizer = gigatoken.Tokenizer.from_json(self.definition)
        self.characters = 0

    def _ids(self, text: str) -> Any:
        if text.isascii() or not _has_recent_characters(text):
            return self.tokenizer.encode(text)
        return self.reference.ids(text)

    def _compare(self, text: str, ids: Any) -> None:
        if max(ids, default=0) < self.reference.id_limit and list(ids) != self.reference.ids(text):
            raise EnginesDisagree(f"on {text[:60]!r}")


@cache
def _is_recent(character: str) -> bool:
    """Whether the engines, with their different versions of Unicode, may treat it differently."""
    if ord(character) >= 0x20000:
        return True
    if unicodedata.ucd_3_2_0.category(character) != "Cn":
        return False
    normalised = unicodedata.combining(character) or unicodedata.decomposition(character)
    return bool(normalised) or unicodedata.category(character) == "Cn"


def _has_recent_characters(text: str) -> bool:
    codes = np.frombuffer(text.encode("utf-32-le"), "<u4")
    present = np.unique(codes[codes > 127])
    return any(map(_is_recent, map(chr, present.tolist())))


def fastest_engine(pipeline: Pipeline, reference: ReferenceEngine) -> FastEngine | ReferenceEngine:
    """The reference if gigatoken is not installed, or cannot do this tokenizer."""
    try:
        return FastEngine(pipeline, reference)
    except (ImportError, RuntimeError, ValueError, EnginesDisagree):
        return reference
