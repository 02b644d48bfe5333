"""Writes tiny stand-ins for the recipes' data and pretrained models: `python experiments/stand_ins.py [FOLDER]`.

The text is Python's own documentation and the weights are random, so they serve to try a recipe and nothing else.
"""

import json
import struct
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

END = "<|endoftext|>"


def write_stand_ins(folder: Path) -> None:
    paragraphs = (" ".join(paragraph.split()) for text in topics.values() for paragraph in text.split("\n\n"))
    texts = list(dict.fromkeys(paragraph for paragraph in paragraphs if len(paragraph) > 200))
    tokenizer = _write_models(folder / "models", texts)
    parts = {"train/00": texts[100:300], "train/01": texts[300:], "val": texts[:50], "test": texts[50:100]}
    for name, part in parts.items():
        _write_lines(folder / f"data/pile/{name}.jsonl.zst", [{"text": text} for text in part])
    examples = [{"dialogue": text[:80], "summary": " ".join(text.split()[:6])} for text in texts]
    _write_lines(folder / "data/samsum/train.jsonl", examples[:40])
    _write_lines(folder / "data/samsum/validation.jsonl", examples[40:48])
    _write_megatron(folder / "data/megatron/wiki_text_document", tokenizer([text + END for text in texts]).input_ids)


def _write_models(folder: Path, texts: list[str]) -> Any:
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, vocab_size=512, special_tokens=[END], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token=END)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    for name, architecture in {"llama": "llama", "phi-2": "phi"}.items():
        config = AutoConfig.for_model(architecture, vocab_size=len(tokenizer), max_position_embeddings=4096, **sizes)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return tokenizer


def _write_lines(path: Path, records: list[dict[str, str]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with pa.output_stream(path) as file:  # compresses by the extension
        file.write("".join(json.dumps(record) + "\n" for record in records).encode())


def _write_megatron(prefix: Path, documents: list[list[int]]) -> None:
    prefix.parent.mkdir(parents=True, exist_ok=True)
    np.concatenate(documents).astype("<i4").tofile(prefix.with_suffix(".bin"))
    lengths = np.array([len(document) for document in documents], "<i4")
    offsets, borders = 4 * (lengths.cumsum(dtype="<i8") - lengths), np.arange(len(lengths) + 1, dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, len(lengths), len(borders))
    prefix.with_suffix(".idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + borders.tobytes())


if __name__ == "__main__":
    write_stand_ins(Path(sys.argv[1] if len(sys.argv) > 1 else "stand-ins"))
