"""The chat templates that TRL ships, and conversations to try on them. No tokenizer is needed to compare text."""

import importlib.util
import re
from collections import Counter
from pathlib import Path

from training.data.reading.conversations import read_conversation, read_tools
from training.data.tokenizing.answers import AnswerFinder
from training.data.tokenizing.chat_template import TEMPLATE_DATE, ChatTemplate

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
# What the models' own tokenizers have as control tokens.
SPECIAL = re.compile(
    r"(<\|[\w:]+\|>|<｜[^｜<>]+｜>|<\|\w+>|<\w+\|>|</?s>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</assistant>|〈\|EOS\|〉)"
)
WEATHER = {
    "name": "weather",
    "description": "Tells the weather.",
    "parameters": {
        "type": "object",
        "properties": {"port": {"type": "string", "description": "A port."}},
        "required": ["port"],
    },
}
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": {"port": "Brest"}}}


def turn(role, content, **rest):
    return {"role": role, "content": content, **rest}


CONVERSATIONS = {
    "plain": ([turn("user", "Two and three?"), turn("assistant", "Five.")], None),
    "longer": (
        [
            turn("system", "Be brief."),
            turn("user", "Two and three?"),
            turn("assistant", "Five."),
            turn("user", 'And "één" more?'),
            turn("assistant", "Six.\nReally."),
        ],
        None,
    ),
    "reasoning": (
        [
            turn("user", "Two and three?"),
            turn("assistant", "Five.", reasoning_content="Add them up.", thinking="Add them up."),
        ],
        None,
    ),
    "tools": (
        [
            turn("user", "Shall I sail?"),
            turn("assistant", "", tool_calls=[CALL]),
            turn("tool", "Gale", tool_call_id="call00001", name="weather"),
            turn("assistant", "Stay home."),
        ],
        TOOLS,
    ),
}


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def marked(text, spans):
    for start, stop in sorted(spans, reverse=True):
        text = f"{text[:start]}⟦{text[start:stop]}⟧{text[stop:]}"
    return text


def ours(template, messages, tools=None, split_turns=False, special=SPECIAL):
    """The examples, and what was counted."""
    counts, finder = Counter(), AnswerFinder(ChatTemplate(template, TOKENS, special), special)
    return finder.examples(read_conversation(messages, read_tools(tools)), counts, split_turns=split_turns), +counts


def theirs(template, messages, tools):
    """transformers' text, and the spans of the template's generation markers; None if it cannot render."""
    from transformers.utils.chat_template_utils import render_jinja_template

    has_markers = bool(re.search(r"{%-?\s*generation", template))
    try:
        [text], spans = render_jinja_template(
            [messages], tools, None, template, has_markers, strftime_now=TEMPLATE_DATE.strftime, **TOKENS
        )
    except Exception:
        return None
    return text, spans[0] if has_markers else None
