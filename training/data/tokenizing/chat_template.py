"""A chat template. How it prints answers and calls is found from made-up conversations, so it needs no markers."""

import json
import re
from datetime import datetime
from functools import cache, cached_property
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from training.data.reading.conversations import REASONING, REASONING_KEYS, Message, function_of, with_function
from training.data.reading.fields import BadRecord

# Some templates print today's date, which would make the tokens depend on it.
TEMPLATE_DATE = datetime(2025, 1, 1)
# Lone surrogates, which no valid text holds.
BREAK, MARK, OTHER = "\udc00", "\udc01", "\udc02"
_ESCAPED_BREAK = re.compile(r"(.)\\udc00")

THINKING = {"enable_thinking": True, "thinking": True}  # as templates call the switch

_QUESTION, _ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
_FUNCTION = {"name": MARK, "arguments": {"x": 1}}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer", "description": "X"}}, "required": ["x"]}
_TOOLS = [{"type": "function", "function": {"name": OTHER, "description": "F", "parameters": _PARAMETERS}}]
_CALL_ID = "call00001"


def common_length(one: str, other: str) -> int:
    return len(commonprefix([one, other]))  # noqa: RUF071


class ChatTemplate:
    def __init__(self, source: str, tokens: dict[str, Any], special: re.Pattern[str]) -> None:
        """`tokens` are the tokenizer's named ones, such as `eos_token`. `special` finds any control token."""
        # What `apply_chat_template` renders with. Going through that would take three times as long.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        self._compiled, self._special = _compile_jinja_template(source), special
        self._variables = tokens | {
            "strftime_now": TEMPLATE_DATE.strftime,
            "documents": None,
            "add_generation_prompt": False,
        }
        self.lead = cache(self._find_lead)
        self.knows_think_tags = "</think>" in source

    def render(self, messages: list[Message], tools: Any = None, **options: bool) -> str:
        fitted = [self._fitted(message) if len(message) > 2 else message for message in messages]
        text = self._render(fitted, tools, **options)
        return _ESCAPED_BREAK.sub(self._unescaped, text) if "\\udc00" in text else text

    def _unescaped(self, found: re.Match[str]) -> str:
        """A template that prints a list with `repr` escapes the `BREAK` within a special token. This restores it."""
        is_ours = self._special.match(found[1] + found.string[found.end() : found.end() + 200])
        return found[1] + BREAK if is_ours else found[0]

    def _render(self, messages: list[Message], tools: Any = None, **options: bool) -> str:
        try:
            return self._compiled.render(self._variables, messages=messages, tools=tools, **options)
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise BadRecord(f"the chat template fails: {error}") from None

    def _try(self, messages: list[Message], tools: Any = None, **options: bool) -> str:
        try:
            return self._render(messages, tools, **options)
        except BadRecord:
            return ""

    def _fitted(self, message: Message) -> Message:
        """With its reasoning and its tool calls in the form that this template reads."""
        if REASONING in message:
            message = message | dict.fromkeys(self.reasoning_keys, message[REASONING])
        if "tool_calls" in message:
            message = message | {"tool_calls": list(map(self._fitted_call, message["tool_calls"]))}
            if self._calling["content"] is None:  # it prints the calls only of a message without content
                message["content"] = None
        return message

    def _fitted_call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = function_of(call).get("arguments") or {}
        if not call.get("function") and self._call_form.get("function"):
            call = {"type": "function"} | call | {"function": {"name": call["name"], "arguments": arguments}}
        if isinstance(function_of(self._call_form).get("arguments"), str):
            return with_function(call, arguments=json.dumps(arguments, ensure_ascii=False))
        return call

    @cached_property
    def reasoning_keys(self) -> list[str]:
        return [key for key in REASONING_KEYS if MARK in self._try([_QUESTION, _ANSWER | {key: MARK}])][:1]

    @cached_property
    def _calling(self) -> Message:
        """A message with a tool call, in the first form that the template prints."""
        as_text = _FUNCTION | {"arguments": '{"x": 1}'}
        calls: list[dict[str, Any]] = [_FUNCTION, {"function": _FUNCTION}, {"function": as_text}]
        forms = [
            {"role": "assistant", "content": content, "tool_calls": [{"id": _CALL_ID, "type": "function"} | call]}
            for content in ("", None)
            for call in calls
        ]
        printed = ((form, self._try([_QUESTION, form], _TOOLS)) for form in forms)
        return next((form for form, text in printed if MARK in text and "{'x': 1}" not in text), forms[0])

    @property
    def _call_form(self) -> dict[str, Any]:
        return self._calling["tool_calls"][0]

    @cached_property
    def prints_tools(self) -> bool:
        return OTHER in self._try([_QUESTION, _ANSWER], _TOOLS)

    def _with_call(self, result: str) -> list[Message]:
        call = self._calling | {"tool_calls": [with_function(self._call_form, name=OTHER)]}
        return [_QUESTION, call, {"role": "tool", "content": result, "tool_call_id": _CALL_ID, "name": "F"}]

    def _find_lead(self, role: str, *, thinks: bool) -> tuple[str, int] | None:
        """What a model is given between a message of this role and its answer, and how much of it ends the message."""
        messages = self._with_call(MARK) if role == "tool" else [{"role": role, "content": MARK}]
        options = THINKING if thinks else {}
        prompted, plain = (self._try(messages, add_generation_prompt=prompts, **options) for prompts in (True, False))
        lead, ending = prompted.rpartition(MARK)[2], plain.rpartition(MARK)[2]
        return (lead, common_length(lead, ending)) if MARK in prompted else None

    @cached_property
    def answer_closer(self) -> str | None:
        """The control token with which a model ends an answer, if that is the same wherever the answer stands."""
        last = [_QUESTION, _ANSWER | {"content": MARK}]
        return self._closer(self._try(last), self._try([*last, _QUESTION, _ANSWER]))

    @cached_property
    def call_closer(self) -> str | None:
        last = [_QUESTION, self._calling]
        return self._closer(self._try(last), self._try([*last, self._with_call("R")[-1], _ANSWER]))

    def _closer(self, as_last: str, followed: str) -> str | None:
        if MARK not in as_last:
            return None
        tail, gap = as_last.partition(MARK)[2], followed.partition(MARK)[2]
        shared = list(self._special.finditer(tail[: common_length(tail, gap)] if gap else tail))
        # A template that prompts for the next turn unasked has more after the token than an end of text.
        is_last = shared and tail[shared[-1].end() :].strip() in ("", self._variables.get("eos_token"))
        return shared[-1][0] if is_last else None
