"""A conversation as text, and the stretches of it that a model would generate."""

import re
from collections import Counter
from itertools import groupby
from typing import NamedTuple

from training.data.reading.conversations import REASONING, Conversation, Message, is_learned
from training.data.reading.fields import BadRecord
from training.data.tokenizing.chat_template import THINKING, ChatTemplate, common_length
from training.data.tokenizing.places import Locator, Part, Span, split_thought

Placed = tuple[Span, Part]
ANCHOR_CHARACTERS = 8  # before a tool's name, so that its arguments are not mistaken for it
_HALF_A_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")
_EMPTY_THOUGHT = re.compile(r"\s*(<think>)?\s*</think>")
_OPEN_THOUGHT = re.compile(r"<think>\s*\Z")


class Marked(NamedTuple):
    text: str
    spans: list[Span]
    """What carries the loss."""


class Rendered(NamedTuple):
    text: str
    spans: dict[int, list[Span]]
    """Of each learned message, by its number."""
    left_out: list[Part]


class AnswerFinder:
    def __init__(self, template: ChatTemplate, special: re.Pattern[str]) -> None:
        self._template, self._locator, self._special = template, Locator(template), special
        self._end_token = re.compile(rf"\s*{special.pattern}")

    def examples(self, conversation: Conversation, counts: Counter[str], *, split_turns: bool) -> list[Marked]:
        """Adds to `counts` what the template leaves out."""
        if self._template.reasoning_keys and not self._template.knows_think_tags:
            conversation = Conversation(list(map(_with_reasoning_apart, conversation.messages)), conversation.tools)
        whole = self._render(conversation)
        examples = [Marked(whole.text, [span for spans in whole.spans.values() for span in spans])]
        left_out = whole.left_out
        if split_turns and any(part.kind != "content" for part in left_out):
            turns = [self._as_last_turn(conversation, number) for number in whole.spans]
            examples, left_out = [example for example, _ in turns], [part for _, parts in turns for part in parts]
        for part in left_out:
            counts["unprinted_answers" if part.kind == "content" else "dropped_thoughts"] += 1
            counts["dropped_thought_bytes"] += 0 if part.kind == "content" else len(part.text.encode(errors="ignore"))
        if conversation.tools and not self._template.prints_tools:
            counts["unprinted_tools"] += 1
        return examples

    def prompt(self, conversation: Conversation) -> str:
        """Up to where the model's next turn begins."""
        return self._template.render(conversation.messages, conversation.tools, add_generation_prompt=True)

    def _as_last_turn(self, conversation: Conversation, number: int) -> tuple[Marked, list[Part]]:
        """The turn as the model would see it, with its reasoning even if the template never prints any."""
        messages, tools = conversation.messages[: number + 1], conversation.tools
        text, spans, left_out = self._render(Conversation(messages, tools))
        (start, stop), left_out = spans[number][0], [part for part in left_out if part.message == number]
        thoughts = [part for part in left_out if part.kind != "content"]
        prompt = self._template.render(messages[:-1], tools, add_generation_prompt=True, **THINKING) if thoughts else ""
        if len(thoughts) != 1 or not self._template.knows_think_tags or prompt.rstrip().endswith("</think>"):
            return Marked(text, spans[number]), left_out
        inline = split_thought(messages[-1]["content"]) if thoughts[0].kind == "thought" else None
        thought = thoughts[0].text if inline else f"\n{thoughts[0].text.strip()}\n"
        thought = thought.lstrip() if _OPEN_THOUGHT.search(prompt) and prompt[-1].isspace() else thought
        empty = _EMPTY_THOUGHT.match(text, start)
        answer = text[empty.end() if empty else start : stop]
        gap = inline[3][: len(inline[3]) - len(inline[3].lstrip())] if inline else "\n\n"
        generated = f"{'' if _OPEN_THOUGHT.search(prompt) else '<think>'}{thought}</think>{gap}{answer.lstrip()}"
        marked = Marked(prompt + generated + text[stop:], [(len(prompt), len(prompt + generated))])
        return marked, [part for part in left_out if part.kind == "content"]

    def _render(self, conversation: Conversation) -> Rendered:
        messages, text = conversation.messages, self._template.render(conversation.messages, conversation.tools)
        parts, places = self._locator.locate(conversation, text)
        placed: list[list[Placed]] = [[] for _ in messages]
        left_out = []
        for part, place in zip(parts, places, strict=True):
            message = messages[part.message]
            if place:
                placed[part.message].append((place, part))
            elif part.kind == "call" or (part.kind == "content" and "tool_calls" not in message):
                what = "tool calls" if part.kind == "call" else "content"
                raise BadRecord(
                    f"the chat template does not print the {what} of message {part.message + 1}, "
                    f"which has the role {message['role']!r}"
                )
            elif is_learned(message):
                left_out.append(part)
        in_order = sorted(each for own in placed for each in own)
        # Some templates print a tool's answer in the middle of the turn that called it.
        stretches = [list(stretch) for _, stretch in groupby(in_order, key=lambda each: each[1].message)]
        spans: dict[int, list[Span]] = {}
        for stretch, following in zip(stretches, [*stretches[1:], None], strict=True):
            if is_learned(messages[number := stretch[0][1].message]):
                start = stretch[0][0][0] if number in spans else self._start(conversation, number, text, placed)
                stop = self._stop(conversation, text, stretch[-1], following[0] if following else None)
                spans.setdefault(number, []).append((start, stop))
        return Rendered(text, spans, left_out)

    def _start(self, conversation: Conversation, number: int, text: str, placed: list[list[Placed]]) -> int:
        """Where the prompt for this turn ends."""
        (first, _), part = min(placed[number])
        before, thinks = conversation.messages[number - 1]["role"], part.kind in ("reasoning", "thought")
        if number and placed[number - 1] and (found := self._template.lead(before, thinks=thinks)):
            (lead, ending), after = found, max(placed[number - 1])[0][1]
            gap = text[after:first]
            given = lead if gap.startswith(lead) else _HALF_A_TAG.sub("", lead[: common_length(lead, gap)])
            # Without a generation prompt, what stands before a plain answer may be the template's heading.
            if after <= first and (len(given) > ending or (given == lead and part.kind != "content")):
                return after + len(given) if gap[len(given) :].strip() else first
        if part.kind == "content" or not number:
            return first
        prompt = self._template.render(conversation.messages[:number], conversation.tools, add_generation_prompt=True)
        return min(len(prompt), first) if text.startswith(prompt) else first

    def _stop(self, conversation: Conversation, text: str, last: Placed, following: Placed | None) -> int:
        """After the token with which the model ends its turn."""
        (start, stop), part = last
        limit = following[0][0] if following else len(text)
        closer = self._template.call_closer if part.kind == "call" else self._template.answer_closer
        if closer and (found := text.find(closer, stop, limit)) >= 0:
            return found + len(closer)
        if part.kind != "call":
            end = self._end_token.match(text, stop)
            return end.end() if end else stop if text[stop:].strip() else len(text)
        if following and is_learned(conversation.messages[following[1].message]):  # the template joins the two turns
            return limit
        if not closer and (end := self._special.search(text, stop, limit)):
            return end.end()
        # No token ends the call, so it goes as far as it would if nothing came after it.
        alone = self._template.render(conversation.messages[: part.message + 1], conversation.tools)
        _, anchor, rest = alone.rpartition(text[max(start - ANCHOR_CHARACTERS, 0) : stop])
        return stop + common_length(rest, text[stop:limit]) if anchor else stop


def _with_reasoning_apart(message: Message) -> Message:
    pieces = message["role"] == "assistant" and REASONING not in message and split_thought(message["content"])
    if not pieces or "<think>" not in pieces[0]:
        return message
    return message | {"content": pieces[3].lstrip()} | ({REASONING: pieces[1].strip()} if pieces[1].strip() else {})
