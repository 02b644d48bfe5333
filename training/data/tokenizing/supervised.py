"""Examples and conversations as ids with a loss mask.

A special token in a template is a control token; in the data it is text. To tell the two apart after rendering,
spellings in the data are broken up by a lone surrogate, which no valid text holds.
"""

import re
from collections import Counter
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from training.data.reading.conversations import Conversation, Message
from training.data.reading.documents import Example, Prompt
from training.data.tokenizing.answers import AnswerFinder, Marked
from training.data.tokenizing.chat_template import BREAK, ChatTemplate
from training.data.tokenizing.engines import EnginesDisagree, ReferenceEngine, fastest_engine
from training.data.tokenizing.pipeline import Pipeline, load_with_transformers
from training.errors import UserError
from training.settings.data import Source

Masked = tuple[np.ndarray, np.ndarray]  # Ids, and which of them are learned.


class SupervisedEncoder:
    def __init__(self, folder: Path, pipeline: Pipeline, literal: ReferenceEngine, *, fast: bool) -> None:
        self.folder, self.pipeline, self.literal = folder, pipeline, literal.tokenizer
        self.reference = ReferenceEngine(pipeline, control=True)
        self.engine = fastest_engine(pipeline, self.reference) if fast else self.reference
        self.control = self.reference.tokenizer
        spellings = [token.content for token in self.control.get_added_tokens_decoder().values() if token.special]
        longest_first = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
        self.special = re.compile(f"({longest_first or '(?!)'})")
        self.eos_text = str(self.control.id_to_token(pipeline.eos))
        self._finder = cache(self._make_finder)

    def mark(self, content: Any, source: Source, counts: Counter[str]) -> list[Marked]:
        """A record's examples. Adds to `counts` what the chat template leaves out."""
        if isinstance(content, Prompt):
            return [self._mark_prompt(content.asked, source)]
        if isinstance(content, Example):
            prompt, completion = map(self._joined, content)
            examples = [Marked(prompt + completion, [(len(prompt), len(prompt + completion))])]
        else:
            finder = self._finder(source.chat_template, bool(content.tools))
            split_turns = source.split_turns is not False and not source.chosen
            examples = finder.examples(self._conversation_as_text(content), counts, split_turns=split_turns)
        return [
            each._replace(text=trimmed) if (trimmed := each.text.rstrip()).endswith(self.eos_text) else each
            for each in examples
        ]

    def encode(self, examples: list[Marked]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """All ids in a row, each example from BOS to EOS; which of them are learned; and each example's length."""
        masked = self._on_the_fast_engine(examples)
        rows = [masked.get(index) or self._on_the_reference(example) for index, example in enumerate(examples)]
        ids, mask = (np.concatenate(arrays) for arrays in zip(*rows, strict=True))
        lengths = np.array([len(row[0]) for row in rows])
        ends = lengths.cumsum()
        unended = np.flatnonzero((ids[ends - 1] != self.pipeline.eos) | (lengths == 0))
        is_open = [self._is_open_ended(examples[index]) for index in unended]
        ids, mask = np.insert(ids, ends[unended], self.pipeline.eos), np.insert(mask, ends[unended], is_open)
        lengths[unended] += 1
        if self.pipeline.bos is not None:
            starts = lengths.cumsum() - lengths
            unbegun = np.flatnonzero(ids[starts] != self.pipeline.bos)
            ids, mask = np.insert(ids, starts[unbegun], self.pipeline.bos), np.insert(mask, starts[unbegun], False)
            lengths[unbegun] += 1
        mask[lengths.cumsum() - lengths] = False  # Nothing of its example precedes the first token.
        return ids, mask, lengths

    @property
    def has_chat_template(self) -> bool:
        return bool(self._transformers.chat_template)

    def learned_bytes(self, example: Marked) -> int:
        answers = "".join(self.special.sub("", example.text[start:stop]) for start, stop in example.spans)
        return len(answers.encode(errors="ignore"))

    def _mark_prompt(self, asked: Example | Conversation, source: Source) -> Marked:
        """Nothing of it is learned. It ends with EOS as every document does, and that is no input."""
        if isinstance(asked, Example):
            text = self._joined(asked.prompt)
        else:
            text = self._finder(source.chat_template, bool(asked.tools)).prompt(self._conversation_as_text(asked))
        return Marked(text + self.eos_text, [(0, 0)])

    def _joined(self, parts: list[tuple[str, str]]) -> str:
        return "".join(own + self._as_text(value) for own, value in parts)

    def _conversation_as_text(self, conversation: Conversation) -> Conversation:
        return Conversation(list(map(self._message_as_text, conversation.messages)), self._as_text(conversation.tools))

    def _is_open_ended(self, example: Marked) -> bool:
        """Whether the last answer runs to the end of the text without a token that ends it."""
        text, (start, stop) = example.text, example.spans[-1]
        return stop == len(text) and not any(found.end() == stop for found in self.special.finditer(text, start))

    def _on_the_fast_engine(self, examples: list[Marked]) -> dict[int, Masked]:
        """That engine gives no offsets, so this returns only the examples whose tokens' sizes add up to their text."""
        chosen = [index for index, example in enumerate(examples) if BREAK not in example.text]
        if self.engine is self.reference or not chosen:
            return {}
        ids, lengths = self.engine.encode([examples[index].text for index in chosen])
        ends = np.concatenate([[0], self._token_bytes[ids].cumsum()])
        borders = np.concatenate([[0], lengths.cumsum()]).tolist()
        offsets, spans, exact = ends[borders].tolist(), [], {}
        for place, index in enumerate(chosen):
            size, own = _in_bytes(examples[index])
            if size == offsets[place + 1] - offsets[place]:
                exact[index] = slice(borders[place], borders[place + 1])
                spans += [(offsets[place] + start, offsets[place] + stop) for start, stop in own if start < stop]
        mask = np.zeros(len(ids), bool)
        starts, stops = np.array(spans, np.int64).reshape(-1, 2).T
        firsts, lasts = ends.searchsorted(starts, "right") - 1, ends.searchsorted(stops)
        for first, last in zip(firsts.tolist(), lasts.tolist(), strict=True):
            mask[first:last] = True
        masked = {index: (ids[tokens], mask[tokens]) for index, tokens in exact.items()}
        if masked:
            sample = min(list(masked)[:8], key=lambda index: len(examples[index].text))
            if not all(map(np.array_equal, masked[sample], self._on_the_reference(examples[sample]))):
                raise EnginesDisagree(f"on {examples[sample].text[:60]!r}")
        return masked

    def _on_the_reference(self, example: Marked) -> Masked:
        """A token is learned if any of its characters is."""
        text, learned = example.text, np.zeros(len(example.text), bool)
        for start, stop in example.spans:
            learned[start:stop] = True
        if BREAK in text:
            learned = learned[[character != BREAK for character in text]]
            parts = [(self.control if i % 2 else self.literal, part) for i, part in enumerate(self.special.split(text))]
        else:
            parts = [(self.control, text)]
        learned_before = [0, *learned.cumsum().tolist()]
        ids, mask, offset = [], [], 0
        for tokenizer, part in parts:
            encoding = tokenizer.encode(part.replace(BREAK, ""))
            ids += encoding.ids
            mask += [learned_before[offset + stop] > learned_before[offset + start] for start, stop in encoding.offsets]
            offset += len(part) - part.count(BREAK)
        return np.array(ids, np.uint32), np.array(mask, bool)

    @cached_property
    def _token_bytes(self) -> np.ndarray:
        """By id, how many bytes of text a token stands for."""
        sizes, added = np.zeros(self.reference.id_limit, np.int64), self.control.get_added_tokens_decoder()
        for token, number in self.control.get_vocab().items():
            if number in added:
                sizes[number] = len(token.encode())
            elif self.reference.is_byte_level:
                sizes[number] = len(token)
            else:
                sizes[number] = 1 if re.fullmatch("<0x..>", token) else len(token.replace("▁", " ").encode())
        return sizes

    def _message_as_text(self, message: Message) -> Message:
        is_plain = len(message) == 2 and not self.special.search(message["content"] + message["role"])
        return message if is_plain else self._as_text(message)

    def _as_text(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.special.sub(_broken, value)
        if isinstance(value, dict):
            return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        return [self._as_text(item) for item in value] if isinstance(value, list) else value

    def _make_finder(self, own_template: str | None, has_tools: bool) -> AnswerFinder:
        tokenizer = self._transformers
        if not own_template and not tokenizer.chat_template:
            raise UserError("the tokenizer has no chat template: give the source with `messages` a `chat_template`")
        source = tokenizer.get_chat_template(own_template, [{}] if has_tools else None)  # some have one for tools
        return AnswerFinder(ChatTemplate(source, tokenizer.special_tokens_map, self.special), self.special)

    @cached_property
    def _transformers(self) -> Any:
        return load_with_transformers(self.folder)


def _broken(spelling: re.Match[str]) -> str:
    return spelling[0][0] + BREAK + spelling[0][1:]


def _in_bytes(example: Marked) -> tuple[int, list[tuple[int, int]]]:
    """The size of its text, and its spans, counted in bytes instead of characters."""
    text, spans = example
    if text.isascii():
        return len(text), [(start, min(stop, len(text))) for start, stop in spans]
    return len(text.encode()), [(len(text[:start].encode()), len(text[:stop].encode())) for start, stop in spans]
