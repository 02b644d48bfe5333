"""A language model without attention."""

from layers import GatedConvolution
from torch import Tensor, nn


class Net(nn.Module):
    def __init__(self, vocab_size: int, width: int, depth: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width)
        self.blocks = nn.ModuleList(GatedConvolution(width) for _ in range(depth))
        self.head = nn.Linear(width, vocab_size)

    def get_output_embeddings(self) -> nn.Linear:
        return self.head

    def forward(self, input_ids: Tensor) -> Tensor:
        tokens = self.embedding(input_ids)
        for block in self.blocks:
            tokens = block(tokens)
        return self.head(tokens)
