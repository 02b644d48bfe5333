"""From the records of any format to documents, with errors that name the file and line."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from training.data.reading.conversations import (
    Conversation,
    listed,
    read_conversation,
    read_prompt,
    read_tools,
    with_system,
    without_common_turns,
)
from training.data.reading.fields import BadRecord, half_a_pair, lookup, optional, template_parts, too_large
from training.data.reading.formats import READERS, BrokenFile, parse_json_line
from training.data.reading.pieces import Extent
from training.data.reading.streams import DECOMPRESSION_ERRORS, lines_before
from training.errors import UserError
from training.settings.data import Source

RawRecord = tuple[int, Any]  # Its line or row number, and what a reader has made of it.
IGNORED_LABEL = -100
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")
_CANONICAL = json.JSONEncoder(ensure_ascii=False, default=str)


class Example(NamedTuple):
    """A filled-in prompt and completion, as (the template's own text, a field's value) pairs."""

    prompt: list[tuple[str, str]]
    completion: list[tuple[str, str]]


class Tokens(NamedTuple):
    ids: np.ndarray
    learned: np.ndarray


class Pair(NamedTuple):
    """Two answers, each with the prompt. They are stored as two documents, one after the other."""

    chosen: Example | Conversation
    rejected: Example | Conversation


class Prompt(NamedTuple):
    """What the model is to answer, and the whole record, which the rewards are given."""

    asked: Example | Conversation
    record: dict[str, Any]


Content = str | Example | Conversation | Pair | Prompt | Tokens


class Document(NamedTuple):
    content: Content
    hash: int  # Of the content alone: the same in every format and under every tokenizer.
    size: int
    number: int
    own_hash: int  # Differs only under `held_out_as`, where `hash` is that of an earlier run's reading.

    def plain_text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        if isinstance(self.content, Pair):
            return "\n".join(self._replace(content=answer).plain_text() for answer in self.content)
        if isinstance(self.content, Prompt):
            return self._replace(content=self.content.asked).plain_text()
        if isinstance(self.content, Example):
            return "".join(literal + value for literal, value in self.content.prompt + self.content.completion)
        assert isinstance(self.content, Conversation)
        return "\n".join(message["content"] for message in self.content.messages)


def read_documents(extent: Extent, source: Source, counts: Counter[str]) -> Iterator[Document]:
    return documents_of(read_records(extent, source), extent, source, counts)


def begins_with_a_conversation(extents: Iterable[Extent], source: Source) -> bool:
    """Only a record shows whether a template's field holds messages. A bad one is left to the tokenizing to report."""
    with suppress(UserError):
        for content, *_ in (each for extent in extents for each in read_documents(extent, source, Counter())):
            return isinstance(content[0] if isinstance(content, Pair | Prompt) else content, Conversation)
    return False


def read_records(extent: Extent, source: Source) -> Iterator[RawRecord]:
    """The part of reading that has to go through the file in order."""
    if source.supervised and extent.format == "text":
        raise UserError(f"{extent.file.path}: plain text has no fields for `prompt` or `messages`")
    if source.separator and extent.format != "text":
        raise UserError(f"{extent.file.path}: `separator` is for plain text, and this is {extent.format}")
    number = 0
    try:
        for number, record in READERS[extent.format](extent, source):
            yield number, record
    except BrokenFile as problem:
        raise UserError(f"{place_of(extent, problem.line, source)}: {problem}") from None
    except (*DECOMPRESSION_ERRORS, ValueError, RecursionError) as problem:
        kind = extent.compression or extent.format
        raise UserError(f"{place_of(extent, number + 1, source)}: cannot read on as {kind}: {problem}") from None


def documents_of(
    records: Iterable[RawRecord], extent: Extent, source: Source, counts: Counter[str]
) -> Iterator[Document]:
    """Adds what it skips to `counts`."""
    is_table, earlier = extent.is_table, source.as_read_earlier()
    for number, record in records:
        try:
            if isinstance(record, BadRecord):
                raise record
            record = parse_json_line(record) if extent.format == "jsonl" else record
            if content := _content(record, source, counts, is_table=is_table):
                document = _document(content, number, source)
                with suppress(BadRecord):  # a record that the earlier run could not read, it has not learned either
                    if earlier and (as_earlier := _content(record, earlier, Counter(), is_table=is_table)):
                        document = document._replace(hash=_document(as_earlier, number, source).hash)
                yield document
            else:
                counts["empty_documents"] += 1
        except BadRecord as problem:
            reject(problem, extent, number, source, counts)
        except RecursionError:
            reject(BadRecord("it is nested too deeply"), extent, number, source, counts)


def reject(problem: BadRecord, extent: Extent, number: int, source: Source, counts: Counter[str]) -> None:
    if not source.skip_bad_records:
        place = place_of(extent, number, source)
        raise UserError(f"{place}: {problem} (`skip_bad_records: true` skips and counts such records)") from None
    counts["bad_records"] += 1


def place_of(extent: Extent, number: int, source: Source) -> str:
    if extent.is_table:
        return f"{extent.file.path}: row {number}"
    return f"{extent.file.path}:{lines_before(extent, source) + number}"


def _content(record: Any, source: Source, counts: Counter[str], *, is_table: bool) -> Content | None:
    if source.format == "tokens":
        return _tokens(record)
    if not source.supervised:
        return _text(record, source.text)
    if source.chosen:
        return _pair(record, source, counts, is_table)
    if source.is_prompt:
        return _prompt(record, source, counts, is_table)
    return _answer(record, source, source.completion, counts, is_table)


def _prompt(record: Any, source: Source, counts: Counter[str], is_table: bool) -> Prompt | None:
    messages = _whole_field(record, source.prompt)
    asked: Example | Conversation | None
    if isinstance(messages, str) and _MESSAGES_AS_TEXT.match(messages) and not source.as_is:  # as a CSV cell has them
        messages = listed(messages, "messages")
    if isinstance(messages, list):
        conversation = read_prompt(messages, _tools(record, source, counts, is_table), is_table=is_table)
        asked = with_system(conversation, record.get("system"))
    else:
        parts = _filled(record, source.prompt or "")
        asked = Example(parts, []) if any(value.strip() for _, value in parts) else None
    return Prompt(asked, record) if asked else None


def _answer(
    record: Any, source: Source, completion: str | None, counts: Counter[str], is_table: bool
) -> Example | Conversation | None:
    if source.messages is not None:
        context, messages = None, lookup(record, source.messages)
    else:
        context, messages = (_whole_field(record, template) for template in (source.prompt, completion))
        if not isinstance(context, list) and not isinstance(messages, list):
            counts["messages_as_text"] += isinstance(messages, str) and bool(_MESSAGES_AS_TEXT.match(messages))
            return _example(record, source.prompt or "", completion or "")
        if (context is None and source.prompt is not None) or messages is None:
            key = "the answers" if source.chosen else "`completion`"
            raise BadRecord(f"where one of `prompt` and {key} is a list of messages, each must be just '{{FIELD}}'")
        context = [{"role": "user", "content": context}] if isinstance(context, str) else context
        messages = [{"role": "assistant", "content": messages}] if isinstance(messages, str) else messages
        if source.chosen and context and all(each in messages[:-1] for each in context):
            context = None  # many sets of pairs repeat the prompt within each answer
    tools = _tools(record, source, counts, is_table)
    return with_system(read_conversation(messages, tools, context=context, is_table=is_table), record.get("system"))


def _pair(record: Any, source: Source, counts: Counter[str], is_table: bool) -> Pair | None:
    chosen = _answer(record, source, source.chosen, counts, is_table)
    rejected = _answer(record, source, source.rejected, Counter(), is_table)
    if chosen is None or rejected is None:
        return None
    if type(chosen) is not type(rejected):
        raise BadRecord("`chosen` and `rejected` must both be text, or both be lists of messages")
    if isinstance(chosen, Conversation) and isinstance(rejected, Conversation):
        return Pair(*without_common_turns(chosen, rejected))
    return Pair(chosen, rejected)


def _tools(record: Any, source: Source, counts: Counter[str], is_table: bool) -> list[dict[str, Any]] | None:
    is_named = source.tools != "tools"
    try:
        tools = read_tools(optional(record, source.tools), is_table=is_table)
    except BadRecord:
        if is_named:
            raise
        counts["unread_tools"] += 1  # a field of this name may be about something else
        return None
    if is_named:
        counts["with_named_tools"] += bool(tools)
    return tools


def _whole_field(record: Any, template: str | None) -> Any:
    """The field's value, if the template is nothing but a field."""
    parts = template_parts(template or "")
    return lookup(record, parts[0][1]) if len(parts) == 1 and parts[0][1] and not parts[0][0].strip() else None


def _tokens(record: Any) -> Tokens | None:
    given = {name: optional(record, name) for name in ("labels", "attention_mask")}
    columns = {"input_ids": lookup(record, "input_ids") or []} | {k: v for k, v in given.items() if v is not None}
    for name, values in columns.items():
        if not isinstance(values, list) or set(map(type, values)) - {int} or len(values) != len(columns["input_ids"]):
            raise BadRecord(f"{name!r} must be a list of whole numbers, one for each token, not {values!r:.60}")
    if not all(0 <= extreme(columns["input_ids"], default=0) < 2**31 for extreme in (min, max)):
        raise BadRecord("'input_ids' holds a number that is no token id")
    ids = np.array(columns["input_ids"], np.int64)
    labels = np.array(columns.get("labels", ids))
    is_there = np.array(columns.get("attention_mask", [1] * len(ids)), bool)
    learned = labels != IGNORED_LABEL
    if (labels != ids)[learned].any():
        raise BadRecord("each of 'labels' must be the token's own id or -100; samerun shifts them itself")
    return Tokens(ids[is_there], learned[is_there]) if learned[is_there].any() else None


def _document(content: Content, number: int, source: Source) -> Document:
    try:
        if isinstance(content, str):
            data = content.encode()
        elif isinstance(content, Tokens):
            data = content.ids.astype("<u4").tobytes()
        else:
            data = _CANONICAL.encode(_as_written(content)).encode()
    except UnicodeEncodeError as error:
        raise half_a_pair(error.object[error.start]) from None
    if len(data) > source.max_document_bytes:
        raise too_large(source)
    digest = xxh3_64_intdigest(data)
    return Document(content, digest, len(data), number, digest)


def _as_written(content: Content) -> Any:
    if isinstance(content, Pair):
        return list(map(_as_written, content))
    if isinstance(content, Prompt):
        return _as_written(content.asked)
    return content.as_written if isinstance(content, Conversation) else content


def _text(record: Any, field: str) -> str | None:
    text = record if isinstance(record, str) else lookup(record, field)
    if not isinstance(text, str | None):
        raise BadRecord(f"the field {field!r} must be text, not {text!r:.60}")
    return None if not text or text.isspace() else text


def _example(record: Any, prompt: str, completion: str) -> Example | None:
    example = Example(_filled(record, prompt), _filled(record, completion))
    return example if any(filled.strip() for _, filled in example.completion) else None


def _filled(record: Any, template: str) -> list[tuple[str, str]]:
    def value(field: str | None) -> str:
        found = lookup(record, field) if field else None
        if not isinstance(found, str | int | float | None):
            raise BadRecord(f"the field {field!r} must be text or a number, not {found!r:.60}")
        return "" if found is None else str(found)

    return [(text, value(field)) for text, field in template_parts(template)]
