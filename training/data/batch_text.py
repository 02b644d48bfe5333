"""A batch as text."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from training.data.batches.corpus import Span
from training.data.batches.samples import NO_LOSS, MicroBatch
from training.data.tokenizing.pipeline import load_pipeline
from training.store.run.items import on_one_line

SHOWN_TOKENS = {False: 40, True: 300}  # by whether the document has a mask
PAIR = ("chosen", "rejected")


def render_batch(batch: MicroBatch, tokenizer: Path) -> str:
    rows = []
    for row, (tokens, text) in enumerate(render_rows(batch, tokenizer)):
        name = f"pair {row // 2 + 1}, {PAIR[row % 2]}" if batch.is_paired else f"row {row + 1}"
        rows.append(f"--- {name}: {tokens} supervised tokens ---\n{text}\n")
    return "\n".join(rows)


def render_rows(batch: MicroBatch, tokenizer: Path) -> Iterator[tuple[int, str]]:
    """How many of each row's tokens carry loss, and its text with those between ⟦ and ⟧."""
    for inputs, targets in zip(batch.input_ids, batch.targets, strict=True):
        learned = np.append(False, targets != NO_LOSS)
        ids = np.where(learned, np.append(0, targets), np.append(inputs, 0))
        # Padding is id 0 without loss, at the end.
        length = len(np.trim_zeros(ids + learned, "b"))
        yield int(learned.sum()), _marked(decoder_of(tokenizer), ids[:length].tolist(), learned[:length].tolist())


def render_document(document: Span, tokenizer: Path) -> str:
    """On one line, and without its middle if it is long."""
    shard, start, stop = document
    decoder = decoder_of(tokenizer)
    half = SHOWN_TOKENS[bool(shard.mask)] // 2
    stretches = [(start, stop)] if stop - start <= 2 * half else [(start, start + half), (stop - half, stop)]
    texts = []
    for first, last in stretches:
        learned = shard.mask.read(first, last).tolist() if shard.mask else [False] * (last - first)
        texts.append(_marked(decoder, shard.file.tokens.read(first, last).tolist(), learned))
    return on_one_line(" … ".join(texts))


def beginning_of(document: Span, tokenizer: Path) -> str:
    shard, start, stop = document
    return decoder_of(tokenizer).decode(shard.file.tokens.read(start, min(stop, start + SHOWN_TOKENS[False])).tolist())


@lru_cache(maxsize=1)
def decoder_of(tokenizer: Path) -> Tokenizer:
    return Tokenizer.from_str(load_pipeline(tokenizer).backend)


def _marked(decoder: Tokenizer, ids: list[int], learned: list[bool]) -> str:
    """Decodes ever longer prefixes, since a token's text can depend on what precedes it."""
    parts, count, shown = [], 0, 0
    whole = decoder.decode(ids, skip_special_tokens=False)
    for is_learned, run in groupby(learned):
        count += len(list(run))
        end = len(decoder.decode(ids[:count], skip_special_tokens=False))
        parts.append(f"⟦{whole[shown:end]}⟧" if is_learned else whole[shown:end])
        shown = end
    return "".join(parts)
