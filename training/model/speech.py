"""How a trained model is spoken to: in the chat template that it has learned, and up to the tokens that end a turn."""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from training.data.reading.conversations import Conversation
from training.data.reading.documents import Example
from training.data.reading.fields import BadRecord, template_parts
from training.data.tokenizing.engines import ReferenceEngine
from training.data.tokenizing.pipeline import load_pipeline, load_with_transformers
from training.data.tokenizing.supervised import SupervisedEncoder
from training.model.config import includes_eos
from training.settings.data import Source
from training.settings.resolved import EngineSpec
from training.store.files import read_json

_QUESTION, _ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
_CALL = _ANSWER | {"content": "", "tool_calls": [{"id": "call00001", "function": {"name": "F", "arguments": {"x": 1}}}]}


def tokenizer_as_trained(spec: EngineSpec) -> Any:
    """Where the sources have several templates, the first is the default, and the others are numbered."""
    tokenizer = load_with_transformers(Path(spec.tokenizer))
    own = list(dict.fromkeys(source.chat_template for source in spec.taught if source.chat_template))
    if own:
        tokenizer.chat_template = own[0]
    if spec.taught and isinstance(tokenizer.chat_template, str) and _lacks_bos(tokenizer):
        tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template
    if own[1:]:
        others = {f"template_{number}": text for number, text in enumerate(own[1:], 2)}
        tokenizer.chat_template = {"default": tokenizer.chat_template} | others
    return tokenizer


def _lacks_bos(tokenizer: Any) -> bool:
    """Training puts it before each conversation, and `apply_chat_template` leaves that to the template."""
    if tokenizer.bos_token is None or tokenizer.encode("a")[0] != tokenizer.bos_token_id:
        return False
    return not tokenizer.apply_chat_template([_QUESTION, _ANSWER], tokenize=False).startswith(tokenizer.bos_token)


def stop_ids(spec: EngineSpec) -> list[int]:
    """The end of text first. The base's own count only if they are of this tokenizer."""
    pipeline = load_pipeline(Path(spec.tokenizer))
    found = [pipeline.eos, *(inherited if includes_eos(inherited := stop_ids_of_base(spec), pipeline.eos) else [])]
    if spec.taught:
        encoder = SupervisedEncoder(Path(spec.tokenizer), pipeline, ReferenceEngine(pipeline), fast=False)
        found += [number for source in spec.taught for number in _turn_ends(encoder, source)]
    return list(dict.fromkeys(found))


def stop_ids_of_base(spec: EngineSpec) -> list[int]:
    if not spec.pretrained:
        return []
    folder = Path(spec.pretrained)
    ids = (read_json(folder / "generation_config.json") or read_json(folder / "config.json") or {}).get("eos_token_id")
    return ids if isinstance(ids, list) else [] if ids is None else [ids]


def _turn_ends(encoder: SupervisedEncoder, source: Source) -> list[int]:
    """The control tokens with which the learned parts of made-up records end."""
    records: list[Any] = []
    if answer := source.completion or source.chosen:
        records.append(Example([("Q", "")], [(text, "A" * bool(field)) for text, field in template_parts(answer)]))
    if source.chat_template or encoder.has_chat_template:
        records += [Conversation([_QUESTION, _ANSWER, _QUESTION, _ANSWER]), Conversation([_QUESTION, _CALL])]
    spellings = []
    for record in records:
        with suppress(BadRecord):  # not every template knows tools
            for text, spans in encoder.mark(record, source, Counter()):
                learned = (text[start:stop].rstrip() for start, stop in spans)
                spellings += [
                    parts[-2] for each in learned if len(parts := encoder.special.split(each)) > 1 and not parts[-1]
                ]
    return [number for each in spellings if (number := encoder.control.token_to_id(each)) is not None]
