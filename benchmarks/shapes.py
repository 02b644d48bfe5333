"""The Llamas, batches and hardware that speed is measured on."""

import os
from dataclasses import dataclass
from typing import Any

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
CORES = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Shape:
    settings: dict[str, Any]
    length: int
    micro_batch: int
    """Of the peers. samerun chooses its own."""
    accumulation: int = 1

    @property
    def rows(self) -> int:
        return self.micro_batch * self.accumulation

    @property
    def tokens(self) -> int:
        return self.length * self.rows

    @property
    def parameters(self) -> int:
        """Without shared heads or tied embeddings."""
        keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size")
        width, inner, layers, vocabulary = map(self.settings.__getitem__, keys)
        return width * (layers * (4 * width + 3 * inner + 2) + 2 * vocabulary + 1)


def llama(width: int, inner: int, layers: int, vocabulary: int, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return sizes | {"num_attention_heads": width // 64} | more


LLAMA_125M = llama(768, 2048, 12, 50304, tie_word_embeddings=True)
LLAMA_1B = llama(2048, 8192, 16, 128256, num_key_value_heads=8, tie_word_embeddings=True)
CPU_SHAPES = {
    "width-256": Shape(llama(256, 688, 4, 50304), 512, 8),
    "width-768": Shape(llama(768, 2048, 4, 8192), 512, 4),
}
SHAPES = {"llama-1b": Shape(LLAMA_1B, 4096, 2, 8)} if ON_GPU else CPU_SHAPES
TINY = Shape(llama(64, 128, 1, 256), 32, 4)
"""For trying a benchmark out."""
