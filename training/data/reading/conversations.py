"""Conversations as people store them, brought into one form: that of transformers' chat templates."""

import json
from typing import Any, NamedTuple

from training.data.reading.fields import BadRecord

Message = dict[str, Any]

ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "model", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
REASONING = REASONING_KEYS[0]


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    as_written: list[Any] | None = None
    """The messages nearly as the file has them. These are hashed, so tidying `messages` never changes a holdout."""


def is_learned(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def read_conversation(
    messages: Any, tools: Any = None, *, context: Any = None, is_table: bool = False
) -> Conversation | None:
    """None if it is empty. The messages of `context` come first, and are not learned."""
    messages, context = listed(messages, "messages"), listed(context, "messages")
    turns = [_message(message, is_table) for message in messages]
    answers = [turn for turn in turns if turn["role"] == "assistant"]
    if turns and not answers:
        roles = ", ".join(dict.fromkeys(turn["role"] for turn in turns))
        raise BadRecord(f"no message has the role 'assistant', so there is nothing to learn; the roles are: {roles}")
    if not any(
        is_learned(turn) and (turn["content"].strip() or "tool_calls" in turn or REASONING in turn) for turn in answers
    ):
        return None
    before = [_message(message, is_table) | {"weight": 0} for message in context]
    for number, turn in enumerate(before + turns, 1):
        if turn["role"] == "user" and not str(turn["content"]).strip():
            raise BadRecord(
                f"message {number} is the user's and is empty, so the answer would be learned without a question"
            )
    return Conversation(before + turns, tools, list(map(_as_written, context + messages)))


def read_prompt(messages: Any, tools: Any, *, is_table: bool) -> Conversation | None:
    """None if it is empty. An answer at its end is left out, since the model is to give its own."""
    turns = [_message(message, is_table) for message in messages]
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    return Conversation(turns, tools, turns) if any(turn["content"].strip() for turn in turns) else None


def with_system(conversation: Conversation | None, system: Any) -> Conversation | None:
    """A record's own field `system` becomes the first message."""
    if conversation is None or not (text := _text(system or "")).strip():
        return conversation
    if (first := conversation.messages[0])["role"] != "system":
        return conversation._replace(messages=[{"content": text, "role": "system"}, *conversation.messages])
    if first["content"].strip() != text.strip():
        raise BadRecord("its field `system` and its first message are two different system prompts")
    return conversation


def without_common_turns(*answers: Conversation) -> list[Conversation]:
    """The turns with which both answers of a pair begin are its prompt, and are not learned."""
    turns = list(zip(*(answer.messages[:-1] for answer in answers), strict=False))
    common = next((index for index, (one, other) in enumerate(turns) if one != other), len(turns))
    return [
        answer._replace(messages=[turn | {"weight": 0} for turn in answer.messages[:common]] + answer.messages[common:])
        for answer in answers
    ]


def read_tools(tools: Any, *, is_table: bool = False) -> list[dict[str, Any]] | None:
    return [_tool(_without_nulls(tool) if is_table else tool) for tool in listed(tools, "tools")] or None


def _as_written(message: Message) -> Message:
    if "from" in message and "value" in message:
        role = {"human": "user", "gpt": "assistant"}.get(message["from"], message["from"])
        message = {"role": role, "content": message["value"]}
    return dict(sorted(({"content": ""} | {key: value for key, value in message.items() if value is not None}).items()))


def _without_nulls(value: Any) -> Any:
    """A table gives each object the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def listed(value: Any, what: str) -> list[Any]:
    value = _parsed(value or "null", f"the {what} are") if isinstance(value, str) else value  # as a CSV cell holds it
    if not isinstance(value, list | None):
        raise BadRecord(f"the {what} must be a list, not {value!r:.60}")
    return value or []


def _parsed(text: str, subject: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise BadRecord(f"{subject} text, but not JSON: {error.msg}") from None


def _message(given: Any, is_table: bool) -> Message:
    if isinstance(given, dict) and {"from", "value"} <= given.keys():  # ShareGPT
        kept = {key: given[key] for key in ("weight", "tool_calls", *REASONING_KEYS) if key in given}
        given = kept | {"role": given["from"], "content": given["value"]}
    is_complete = isinstance(given, dict) and isinstance(given.get("role"), str)
    if not is_complete or not ("content" in given or "tool_calls" in given or "function_call" in given):
        raise BadRecord(f"a message needs a `role` and text as its `content`: {given!r:.80}")
    message = _without_nulls(given) if is_table else {key: value for key, value in given.items() if value is not None}
    role = message["role"].strip().lower()
    message["role"], message["content"] = ROLES.get(role, role), _text(message.get("content", ""))
    if role in ("function_call", "tool_call") and "tool_calls" not in message:
        message["tool_calls"], message["content"] = _parsed(message["content"], f"a `{role}` turn is"), ""
    if len(message) > 2:
        _read_extras(message)
    return dict(sorted(message.items()))


def _read_extras(message: Message) -> None:
    if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
        calls = _parsed(calls, "the tool calls are") if isinstance(calls, str) else calls
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    given = [message.pop(key, "") for key in REASONING_KEYS]  # a flag or a number is only a note about it
    thoughts = dict.fromkeys(
        text for each in given if not isinstance(each, int | float) and (text := _text(each)).strip()
    )
    if len(thoughts) > 1:
        raise BadRecord(f"a message has different reasoning under two of {', '.join(REASONING_KEYS)}")
    if thoughts:
        [message[REASONING]] = thoughts
    if message.get("weight", 1) not in (0, 1):
        raise BadRecord(f"a message's `weight` must be 0 or 1, not {message['weight']!r:.20}")


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise BadRecord(f"a message needs text as its `content` and its reasoning, not {content!r:.60}")
    parts = [part if isinstance(part, dict) else {"text": part} for part in content]
    for part in parts:
        if not isinstance(part.get("text"), str) or part.get("type") not in (None, "text", "input_text", "output_text"):
            raise BadRecord(f"a message has a part that is not text: {part!r:.60}")
    return "".join(part["text"] for part in parts)


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    return call.get("function") or call


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    return call | ({"function": call["function"] | changes} if call.get("function") else changes)


def _call(call: Any) -> dict[str, Any]:
    function = function_of(call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord(f"a tool call needs a `name`: {call!r:.80}")
    if not isinstance(arguments := function.get("arguments"), str):
        return call
    return with_function(call, arguments=_parsed(arguments or "{}", "a tool call's arguments are"))


def _tool(tool: Any) -> dict[str, Any]:
    tool = _parsed(tool, "a tool is") if isinstance(tool, str) else tool
    if not isinstance(tool, dict):
        raise BadRecord(f"a tool must be a JSON schema, not {tool!r:.60}")
    return tool
