"""`samerun inspect --documents`: each piece of a row's text stands at the place that is named for it."""

import gzip
import json
import re

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet
from tokenizers import Tokenizer

from tests.data.support import write_megatron
from tests.support.lab import sentences

END = "<|endoftext|>"
PREPARE = ("train_tokenizer", "tokenize")


def write_corpus(folder):
    """Returns the sources, and the text at each place, as counted while writing."""
    texts, places = (f"{number} {text[:20]}" for number, text in enumerate(sentences(400, seed=3))), {}

    def write_lines(source, name, lines_of, header=()):
        lines = list(header)
        for number in range(30):
            places[f"{source}: {name}, line {len(lines) + 1}"] = text = next(texts) if number % 10 else "a copy"
            lines += lines_of(text)
        content = "".join(line + "\r\n" for line in lines).encode()
        (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)

    write_lines("lines", "a.jsonl", lambda text: [json.dumps({"text": text}), ""])
    write_lines("lines", "b.jsonl.gz", lambda text: [json.dumps({"text": text})])
    write_lines("cells", "c.csv", lambda text: [f'{text},"two', 'lines"'], header=["text,remark"])
    write_lines("prose", "d.txt", lambda text: [text, "", ""])
    rows = [next(texts) for _ in range(30)]
    parquet.write_table(pyarrow.table({"text": rows}), folder / "e.parquet", row_group_size=7)
    places |= {f"table: e.parquet, row {number}": text for number, text in enumerate(rows, 1)}
    sources = {
        "lines": {"path": ["a.jsonl", "b.jsonl.gz"]},
        "cells": {"path": "c.csv"},
        "prose": {"path": "d.txt", "document": "paragraph"},
        "table": {"path": "e.parquet"},
    }
    return sources, places


def shown_rows(lab, capsys, step):
    """For each row, the places that are named, and its text cut at the ends of documents."""
    capsys.readouterr()
    assert lab.samerun("inspect", "--step", str(step), "--documents") == 0
    for row in re.split(r"--- row .* ---\n", capsys.readouterr().out)[1:]:
        text = re.sub(r"(?m)^source .*\n|[⟦⟧]", "", row).removesuffix("\n\n")
        yield re.findall(r"(?m)^source (.*)", row), text.removesuffix(END).split(END)


@pytest.mark.slow
def test_text_files(new_lab, capsys):
    lab = new_lab({"data": {"sequence_length": 48, "piece_bytes": 400, "holdout": 0.1}})
    sources, places = write_corpus(lab.folder)
    lab.set({"data.sources": sources, "data.validation": [], "train.global_batch_size": 120})
    lab.run(PREPARE)
    seen = set()
    for named, parts in shown_rows(lab, capsys, 1):
        assert all(part.strip() in places[place] for place, part in zip(named, parts, strict=True)), (named, parts)
        seen.update(named)
    assert {place.partition(",")[0] for place in seen} == {place.partition(",")[0] for place in places}
    assert {place for place, text in places.items() if text == "a copy"} <= seen  # not all at the first one's place


def test_files_of_tokens(new_lab, capsys):
    lab = new_lab()
    lab.run(PREPARE)
    tokenizer = lab.spec().data.tokenizer
    encoder = Tokenizer.from_file(f"{tokenizer}/tokenizer.json")
    texts = [f"{number} {text[:20]}" for number, text in enumerate(sentences(20, seed=3))]
    documents = [encoder.encode(text + END).ids for text in texts]
    write_megatron(lab.folder / "megatron", [[ids] for ids in documents])
    np.concatenate(documents).astype("<u2").tofile(lab.folder / "flat.bin")
    sources = {"megatron": {"path": "megatron", "format": "megatron"}}
    sources["flat"] = {"path": "flat.bin", "format": "tokens", "dtype": "uint16"}
    lab.set({"data.sources": sources, "data.validation": [], "tokenizer": {"pretrained": tokenizer}})
    lab.run(("load_tokenizer", "tokenize"))
    files = set()
    for named, parts in shown_rows(lab, capsys, 1):
        for place, part in zip(named, parts, strict=True):
            file, number = place.split(", document ")
            assert part in texts[int(number) - 1]
            files.add(file)
    assert files == {"megatron: megatron.bin", "flat: flat.bin"}
