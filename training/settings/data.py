"""The `data` and `tokenizer` sections."""

import codecs
import re
from collections import Counter
from pathlib import PurePath
from string import Formatter
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from training.settings.base import Count, Name, NonNegative, Positive, Section, Share
from training.settings.curation import Decontaminate, Dedup, Filter
from training.settings.samples import ANSWER, PREFERENCE_PAIR, SEQUENCE, SampleKind
from training.settings.user_code import file_of

Format = Literal["auto", "text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "megatron", "tokens", "python"]
Batching = Literal["packing", "padding", "whole"]
_USES = ("mixture", "validation", "test")  # the settings that name sources


class TokenizerTraining(Section):
    """A byte-level BPE tokenizer, trained on the training sources."""

    vocab_size: Annotated[Count, Field(ge=257)] = 4096
    """Size of the vocabulary, including the 256 bytes and the end-of-text token."""
    sample_bytes: Count = 100_000_000
    """About how much text to learn from, spread over all training files."""


class Tokenizer(Section):
    """Where the tokenizer comes from. With neither `pretrained` nor `train`, it is the model's own."""

    pretrained: str | None = None
    """A Hub name or a folder."""
    revision: str | None = None
    """Branch, tag or commit of a Hub tokenizer."""
    train: TokenizerTraining | None = None
    """Train a new tokenizer."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.pretrained and self.train:
            raise ValueError("give either `pretrained` or `train`, not both")
        if self.revision and not self.pretrained:
            raise ValueError("`revision` needs `pretrained`")
        return self


class Source(Section):
    """A set of files, and how to get documents out of them."""

    path: str | list[str] | None = None
    """A file, folder or glob, or a list of them; for Megatron data the prefix. With `dataset`: within the data set."""
    dataset: str | None = None
    """Name of a data set on the Hub."""
    revision: str | None = None
    """Branch, tag or commit of `dataset`."""
    split: str | None = None
    """Of a data set or folder that has splits; `all` takes every file. Default: `train`, or what the source is for."""
    # Filled in by `Data`.
    role: SkipJsonSchema[Literal["train", "validation", "test"]] = "train"
    """What the source is for."""
    format: Format = "auto"
    """`auto` goes by each file's extension. `python` is Python's own documentation and needs no path."""
    text: str = "text"
    """The field that holds a document. It may be nested: `instances[0].output`."""
    prompt: str | None = None
    """Template for the part of an example that carries no loss, such as `Q: {question}`. Alone, it is for `grpo`."""
    completion: str | None = None
    """Template for the part of an example that is learned, such as ` {answer}`."""
    chosen: str | None = None
    """For preference pairs: template for the better answer to `prompt`. The field may hold a list of messages."""
    rejected: str | None = None
    """For preference pairs: template for the worse answer."""
    messages: str | None = None
    """The field that holds a conversation: a list of `{role, content}`. The assistant's turns are learned."""
    chat_template: str | None = None
    """A Jinja chat template for `messages`, in place of the tokenizer's."""
    tools: str = "tools"
    """The field that holds a conversation's tools, if a record has any."""
    split_turns: bool | None = None
    """Where the chat template drops reasoning, each assistant turn is an example with its own. `false` drops it."""
    dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = None
    """With `format: tokens`: the type of the ids in a file that does not say."""
    separator: Annotated[str, Field(min_length=1, max_length=1000)] | Literal[False] | None = None
    """What stands between the documents of plain text. Default: `<|endoftext|>`. With `false`, that is text too."""
    document: Literal["file", "paragraph", "line"] = "file"
    """What one document is in plain text. Paragraphs are separated by blank lines."""
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """The column separator, if it is not a comma, semicolon or tab."""
    encoding: str = "utf-8"
    """Encoding of text, JSON and CSV files."""
    skip_bad_records: bool = False
    """Skip and count records that cannot be read, instead of stopping at the first."""
    as_is: bool = False
    """Train on it although it looks mistaken: messages that are written as text, or rows of ids that never end."""
    max_document_bytes: Count = 32_000_000
    """A larger record is a bad record. A long novel has 3 MB."""
    filter: Annotated[list[Filter], Field(max_length=100)] = Field(default=[])
    """What a document has to pass: rules such as `gopher_quality`, `{field: score, min: 3}`, or `my/file.py:keep`."""
    max_tokens: Count | None = None
    """Train only on its first so many tokens, of those that curation leaves."""
    # Filled in by the planner.
    held_out_as: SkipJsonSchema[dict[str, str | None] | None] = None
    """How an earlier run has read these records. They are hashed as it has them, and so the same are held out."""

    legacy_values: ClassVar = {
        "tools": "tools",
        "split_turns": None,
        "dtype": None,
        "separator": None,
        "chosen": None,
        "rejected": None,
        "held_out_as": None,
    }

    @field_validator("filter", mode="before")
    @classmethod
    def _as_a_list(cls, filters: Any) -> Any:
        return filters if isinstance(filters, list) else [] if filters is None else [filters]

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        try:
            return codecs.lookup(encoding).name.removesuffix("-sig")
        except LookupError:
            raise ValueError(f"unknown encoding {encoding!r}") from None

    @field_validator("prompt", "completion", "chosen", "rejected")
    @classmethod
    def _sound_template(cls, template: str | None, info: ValidationInfo) -> str | None:
        fields = [part[1:] for part in Formatter().parse(template or "") if part[1] is not None]
        if any(not name or spec or conversion for name, spec, conversion in fields):
            raise ValueError("braces must hold a field's name and nothing else; write {{ and }} for literal ones")
        if info.field_name != "prompt" and template is not None and not fields:
            raise ValueError(f"names no field; write it as a template, such as '{{{template or 'answer'}}}'")
        return template

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.format == "python" and (self.path or self.dataset):
            raise ValueError("`format: python` takes no `path` or `dataset`")
        if self.format != "python" and not (self.path or self.dataset):
            raise ValueError("needs a `path` or a `dataset`")
        if self.revision and not self.dataset:
            raise ValueError("`revision` needs `dataset`")
        if (self.chosen is None) != (self.rejected is None):
            raise ValueError("`chosen` and `rejected` go together")
        if self.chosen and (self.completion or self.messages or self.text != "text" or self.split_turns):
            raise ValueError("`chosen` and `rejected` exclude `completion`, `messages`, `text` and `split_turns`")
        if self.completion is not None and self.prompt is None:
            raise ValueError("`prompt` and `completion` go together")
        if (self.text != "text") + (self.prompt is not None) + (self.messages is not None) > 1:
            raise ValueError("give only one of `text`, `prompt` with `completion`, and `messages`")
        if self.is_prompt and not any(field for _, field, _, _ in Formatter().parse(self.prompt or "")):
            raise ValueError(f"`prompt` names no field; write it as a template, such as '{{{self.prompt}}}'")
        given = {"chat_template": self.chat_template, "tools": self.tools != "tools", "split_turns": self.split_turns}
        for key, is_set in given.items():
            if is_set and not self.supervised:
                raise ValueError(f"`{key}` needs `messages`")
        if self.dtype and self.format != "tokens":
            raise ValueError("`dtype` needs `format: tokens`")
        if self.separator and (self.document != "file" or self.format not in ("auto", "text")):
            raise ValueError("`separator` is for plain text, and in place of `document`")
        if self.supervised and self.format in ("text", "megatron", "tokens", "python"):
            raise ValueError(f"`format: {self.format}` has no fields for `prompt` or `messages`")
        return self

    @property
    def supervised(self) -> bool:
        """Whether only some of a document's tokens carry loss."""
        return any(part is not None for part in (self.prompt, self.messages, self.chosen))

    @property
    def is_prompt(self) -> bool:
        """Whether the answer is left to the model."""
        return self.prompt is not None and self.completion is None and self.chosen is None

    @property
    def has_text(self) -> bool:
        return self.format not in ("megatron", "tokens")

    def as_read_earlier(self) -> Self | None:
        """With the fields of `held_out_as`, if it has that."""
        return self.model_copy(update=self.held_out_as | {"held_out_as": None}) if self.held_out_as else None

    def filter_files(self) -> list[str]:
        return [file for each in self.filter if isinstance(each, str) and (file := file_of(each))]

    def paths(self) -> list[str]:
        return [self.path] if isinstance(self.path, str) else self.path or ["."]

    def patterns(self) -> list[str]:
        """Shell patterns, in which `*` also matches `/`, that cover the files to download from `dataset`."""
        paths = [PurePath(path).as_posix().replace("**/", "*") for path in self.paths()]
        if self.format == "megatron":
            return [megatron_prefix(path) + suffix for path in paths for suffix in (".bin", ".idx")]
        if self.format == "tokens":
            paths += [f"{path}.index" for path in paths if path.endswith(".ds")]
        return ["*"] if "." in paths else [pattern for path in paths for pattern in (path, f"{path}/*")]

    def reading(self) -> dict[str, Any]:
        """What determines the documents, beside the content of the files."""
        idle = ("split_turns",) * (not self.supervised)
        return self.identity(
            without=("path", "dataset", "revision", "split", "role", "as_is", "filter", "max_tokens", *idle)
        )


class Data(Section):
    """What is trained and evaluated on."""

    sequence_length: Count = 256
    """Input tokens per sample."""
    batching: Literal["auto"] | Batching = "auto"
    """`packing` cuts the stream of documents into samples; `padding` makes a sample of each; `whole` fills a sample
    with whole, isolated ones. `auto`: `packing` for plain text, `whole` for examples, and `padding` for pairs."""
    max_too_long: Share = 0.05
    """Examples that do not fit into a sample are left out. A source with a larger share of them is refused."""
    isolate_documents: bool = False
    """With packing, stop attention and restart positions at document borders."""
    sources: Annotated[dict[Name, Source], Field(min_length=1)]
    """The sources, by name."""
    mixture: dict[str, NonNegative] | list[str] = Field(default=[])
    """Weights of the training sources, as shares of samples; a list, to share by size; `best`; or Megatron's
    `"WEIGHT PREFIX WEIGHT PREFIX"`. Default: every source that is not named in `validation` or `test`."""
    max_repeats: Positive = 4
    """A proposed mixture, as with `mixture: best`, goes through no source more often than this."""
    dedup: Dedup | None = None
    """`exact`, `near`, or a section. Default: off."""
    decontaminate: Decontaminate | None = None
    """`true`, or a section. Default: off."""
    holdout: Share = 0
    """Share of each training source's documents, chosen by their hash, that is validated on and never trained on."""
    validation: list[str] = Field(default=[])
    """Sources to validate on, each reported apart; or Megatron prefixes in one string."""
    test: list[str] = Field(default=[])
    """Sources to evaluate the final model on; or Megatron prefixes in one string."""
    skip_steps: list[Count | tuple[Count, Count]] = Field(default=[])
    """Batches to leave out, singly or as `[first, last]`, numbered as the steps of the run without skips."""
    piece_bytes: Count = 256_000_000
    """Bytes of input per tokenization piece. It does not change the tokens."""
    # Filled in from a Megatron string, and kept so that the check can warn.
    repeated_prefixes: SkipJsonSchema[list[str]] = Field(default=[])
    """Megatron prefixes that `mixture` lists more than once."""
    # Filled in from `mixture: best` and by a sweep. The planner replaces it by weights.
    mixture_search: SkipJsonSchema[int | Literal["best"] | None] = None
    """The number of a drawn mixture, or `best`."""

    legacy_values: ClassVar = {"dedup": None, "decontaminate": None}

    @field_validator("dedup", "decontaminate", mode="before")
    @classmethod
    def _as_a_switch(cls, value: Any) -> Any:
        return {} if value is True else None if value is False else value

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not isinstance(values.get("sources", {}), dict):
            return values
        values = {**values, "sources": dict(values.get("sources", {}))}
        if values.get("mixture") == "best":
            if isinstance(values.get("mixture_search"), int):
                raise ValueError("`mixture: best` belongs in one of `runs` that goes on from no drawn one")
            values |= {"mixture": None, "mixture_search": "best"}
        for key in _USES:
            if isinstance(values.get(key), str):
                _expand_string(values, key)
            elif values.get(key) is None:
                values[key] = []
        if values["mixture"] == [] and isinstance(values["validation"], list) and isinstance(values["test"], list):
            evaluated = values["validation"] + values["test"]
            values["mixture"] = [str(name) for name in values["sources"] if name not in evaluated]
        for name, source in values["sources"].items():
            uses = (key for key in _USES if isinstance(values[key], list | dict) and name in values[key])
            if isinstance(source, dict):
                values["sources"][name] = source | {"role": next(uses, "mixture").replace("mixture", "train")}
        return values

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key in _USES:
            for name, times in Counter(list(getattr(self, key))).items():
                if name not in self.sources:
                    raise ValueError(f"`{key}` names {name!r}, but the sources are: {', '.join(self.sources)}")
                if times > 1:
                    raise ValueError(f"`{key}` names {name!r} twice")
        if not self.training_sources():
            raise ValueError("no source is left to train on: name one in `mixture`")
        if self.has_pairs and (others := [name for name in self.used_sources() if not self.sources[name].chosen]):
            raise ValueError(f"source {others[0]} needs `chosen` and `rejected` too: a run takes only pairs, or none")
        if self.has_pairs and self.batching not in ("auto", "padding"):
            raise ValueError(f"preference pairs need `batching: padding`, not {self.batching}")
        for entry in self.skip_steps:
            if isinstance(entry, tuple) and entry[0] > entry[1]:
                raise ValueError(f"`skip_steps`: the range {list(entry)} ends before it starts")
        return self

    @model_validator(mode="after")
    def _can_be_curated(self) -> Self:
        training, evaluated = self.training_sources(), [*self.validation, *self.test]
        for name, source in self.sources.items():
            is_curated = name in training and bool(self.dedup or self.decontaminate)
            if not source.has_text and (source.filter or is_curated or (self.decontaminate and name in evaluated)):
                raise ValueError(f"source {name} is tokenized, and curation needs text")
            if name in evaluated and source.max_tokens:
                raise ValueError(f"source {name}: `max_tokens` is for training; see evaluation.samples")
            if name in evaluated and name in training and (is_curated or source.filter):
                raise ValueError(f"source {name} is curated, so it cannot be evaluated on too; use `holdout`")
        if self.mixture_search is not None and len(training) < 2:
            raise ValueError("a search for a `mixture` needs two training sources or more")
        return self

    @property
    def has_pairs(self) -> bool:
        return any(self.sources[name].chosen for name in self.used_sources())

    @property
    def sample(self) -> SampleKind:
        if any(self.sources[name].is_prompt for name in self.used_sources()):
            return ANSWER
        return PREFERENCE_PAIR if self.has_pairs else SEQUENCE

    @property
    def isolates(self) -> bool:
        return self.isolate_documents or "whole" in map(self.batching_of, self.training_sources())

    def batching_of(self, name: str) -> Batching:
        if self.batching != "auto":
            return self.batching
        if not self.sources[name].supervised:
            return "packing"
        return "whole" if name in self.training_sources() and self.sample == SEQUENCE else "padding"

    @property
    def training_batching(self) -> str:
        """`auto` where the training sources differ in it."""
        kinds = set(map(self.batching_of, self.training_sources()))
        return kinds.pop() if len(kinds) == 1 else "auto"

    def identity(self, *, without: tuple[str, ...] = ()) -> dict[str, Any]:
        unrelated = ("max_too_long", "max_repeats", "mixture_search")
        return super().identity(without=(*without, *unrelated)) | {"batching": self.training_batching}

    def training_sources(self) -> list[str]:
        """Sorted, since the order in which the settings list them must not matter."""
        return sorted(name for name in self.mixture if isinstance(self.mixture, list) or self.mixture[name] > 0)

    def used_sources(self) -> list[str]:
        return [*self.training_sources(), *self.validation, *self.test]

    def skipped(self) -> list[tuple[int, int]]:
        """`skip_steps` as sorted ranges (first, last) that neither overlap nor touch."""
        merged: list[tuple[int, int]] = []
        for first, last in sorted((entry, entry) if isinstance(entry, int) else entry for entry in self.skip_steps):
            if merged and first <= merged[-1][1] + 1:
                merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
            else:
                merged.append((first, last))
        return merged


def megatron_prefix(path: str) -> str:
    return re.sub(r"\.(bin|idx)$", "", path)


def _expand_string(values: dict[str, Any], key: str) -> None:
    """Replaces a source's name, a bare prefix or `WEIGHT PREFIX ...` by names of sources, which it adds as needed."""
    words = values[key].split()
    if len(words) == 1:
        words = ["1", *words]
    try:
        pairs = [(word, float(weight)) for weight, word in zip(words[::2], words[1::2], strict=True)]
    except ValueError:
        raise ValueError(f'`{key}`: expected a list, or "WEIGHT PREFIX WEIGHT PREFIX ...": {values[key]!r}') from None
    weights: dict[str, float] = {}
    for word, weight in pairs:
        name = word if word in values["sources"] else _megatron_source(values["sources"], word)
        if key == "mixture" and name in weights:
            values["repeated_prefixes"] = sorted({*values.get("repeated_prefixes", []), word})
        weights[name] = weights.get(name, 0) + weight
    values[key] = weights if key == "mixture" else list(weights)


def _megatron_source(sources: dict[str, Any], prefix: str) -> str:
    """The name of the source for a prefix. It comes from the file's name, so that it survives a move."""
    source = {"path": megatron_prefix(prefix), "format": "megatron"}
    name = stem = re.sub(r"^\W|[^\w.-]", "_", PurePath(source["path"]).name)
    number = 1
    while sources.setdefault(name, source) != source:
        number += 1
        name = f"{stem}-{number}"
    return name
