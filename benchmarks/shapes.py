"""The models, batches and hardware that speed is measured on."""

import os
from dataclasses import dataclass
from typing import Any

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
CORES = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Shape:
    architecture: str
    settings: dict[str, Any]
    length: int
    micro_batch: int
    accumulation: int = 1

    @property
    def tokens(self) -> int:
        """Per step and rank."""
        return self.length * self.micro_batch * self.accumulation


def llama(width: int, inner: int, layers: int, vocabulary: int, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return sizes | {"num_attention_heads": width // 64} | more


GPT3 = {"vocab_size": 50304, "n_positions": 2048, "activation_function": "gelu_pytorch_tanh"}
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
LLAMA_1B = llama(2048, 8192, 16, 128256, num_key_value_heads=8, tie_word_embeddings=True)
CPU_SHAPES = {
    "width-256": Shape("llama", llama(256, 688, 4, 50304), 512, 8),
    "width-768": Shape("llama", llama(768, 2048, 4, 8192), 512, 4),
}
GPU_SHAPES = {
    "gpt3-125m": Shape("gpt2", GPT3 | NO_DROPOUT, 2048, 16, 4),
    "llama-1b": Shape("llama", LLAMA_1B, 4096, 2, 8),
}
SHAPES = GPU_SHAPES if ON_GPU else CPU_SHAPES
