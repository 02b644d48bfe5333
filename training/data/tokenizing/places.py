"""Where each part of a conversation stands in its rendered text."""

import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from training.data.reading.conversations import REASONING, Conversation, Message, function_of, with_function
from training.data.reading.fields import BadRecord
from training.data.tokenizing.chat_template import MARK, ChatTemplate, common_length

Span = tuple[int, int]
# A part's number, between lone surrogates.
_SLOT = re.compile("\udc03(\\d+)\udc04")
_THOUGHT = re.compile(r"(\s*(?:<think>)?)(.*)(</think>)(.*)", re.DOTALL)


class Part(NamedTuple):
    message: int
    kind: str
    """`content`, `reasoning` (under its own key), `thought` (between think tags in the content) or `call` (a name)."""
    text: str


class Locator:
    """Renders the conversation with a slot for each part, and fills the slots from the real text.

    Conversations of one shape share that skeleton. If a template treats a part by what it says, the filling fails, and
    each part is found by changing it and looking where the text changes.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._skeleton = lru_cache(maxsize=512)(self._render_skeleton)

    def locate(self, conversation: Conversation, text: str) -> tuple[list[Part], list[Span | None]]:
        """None for a part that the template leaves out."""
        parts: list[Part] = []
        messages, is_plain = [], not conversation.tools
        for number, message in enumerate(conversation.messages):
            messages.append(_with_slots(message, number, parts))
            is_plain = is_plain and len(message) == 2
        # Hashing tuples is much quicker than writing JSON.
        shape = tuple((each["role"], each["content"]) for each in messages) if is_plain else None
        skeleton = self._skeleton(shape or json.dumps([messages, conversation.tools], default=str))
        places = skeleton and _fill(skeleton, parts, text)
        places = places or [self._by_change(messages, conversation, parts, index, text) for index in range(len(parts))]
        return parts, places

    def _render_skeleton(self, shape: str | tuple[tuple[str, str], ...]) -> list[str] | None:
        """Literal text and the numbers of parts, in turns."""
        plain = [] if isinstance(shape, str) else [{"content": content, "role": role} for role, content in shape]
        try:
            return _SLOT.split(self._template.render(*(json.loads(shape) if isinstance(shape, str) else [plain])))
        except BadRecord:
            return None

    def _by_change(
        self, slotted: list[Message], conversation: Conversation, parts: list[Part], index: int, text: str
    ) -> Span | None:
        def fill(value: str) -> str:
            return _SLOT.sub(lambda slot: MARK if int(slot[1]) == index else parts[int(slot[1])].text, value)

        messages, number = list(conversation.messages), parts[index].message
        messages[number] = slotted[number] | {
            key: fill(slotted[number][key]) for key in ("content", REASONING) if key in slotted[number]
        }
        if calls := slotted[number].get("tool_calls"):
            messages[number]["tool_calls"] = _renamed(calls, fill)
        other = self._template.render(messages, conversation.tools)
        if other == text:
            return None
        start = common_length(text, other)
        if parts[index].kind == "call":  # the tool's answer may name it again
            return start, start + len(parts[index].text)
        return start, len(text) - common_length(text[start:][::-1], other[start:][::-1])


def split_thought(content: str) -> tuple[str, ...] | None:
    """The opening tag if there is one, the thought, the closing tag and the answer."""
    return found.groups() if "</think>" in content and (found := _THOUGHT.fullmatch(content)) else None


def _with_slots(message: Message, number: int, parts: list[Part]) -> Message:
    def slot(kind: str, text: str, *, even_if_blank: bool = False) -> str:
        if not (text.strip() or even_if_blank):
            return text
        parts.append(Part(number, kind, text))
        return f"\udc03{len(parts) - 1}\udc04"

    slotted, is_answer = dict(message), message["role"] == "assistant"
    if REASONING in message:
        slotted[REASONING] = slot("reasoning", message[REASONING])
    needs_place = is_answer and "tool_calls" not in message
    before, answer = "", message["content"]
    if is_answer and (pieces := split_thought(answer)):
        opening, thought, closing, answer = pieces
        before = opening + slot("thought", thought) + closing
    slotted["content"] = before + slot("content", answer, even_if_blank=needs_place)
    if "tool_calls" in message:
        slotted["tool_calls"] = _renamed(message["tool_calls"], lambda name: slot("call", name))
    return slotted


def _renamed(calls: list[dict[str, Any]], rename: Callable[[str], str]) -> list[dict[str, Any]]:
    return [with_function(call, name=rename(function_of(call)["name"])) for call in calls]


def _fill(skeleton: list[str], parts: list[Part], text: str) -> list[Span | None] | None:
    places: list[Span | None] = [None] * len(parts)
    if not text.startswith(skeleton[0]):
        return None
    position = len(skeleton[0])
    for index, literal in zip(map(int, skeleton[1::2]), skeleton[2::2], strict=True):
        for printed in _printed_forms(parts[index].text):
            if text.startswith(printed, position) and text.startswith(literal, position + len(printed)):
                break
        else:
            return None
        places[index] = places[index] or (position, position + len(printed))
        position += len(printed) + len(literal)
    return places if position == len(text) else None


def _printed_forms(value: str) -> Iterator[str]:
    yield value
    trimmed = {value.strip(), value.lstrip(), value.rstrip(), value.strip("\n"), value.lstrip("\n")}
    yield from sorted(trimmed, key=lambda form: (-len(form), form))
    yield json.dumps(value, ensure_ascii=False)[1:-1]
