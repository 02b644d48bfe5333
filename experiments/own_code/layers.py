"""The block of net.py."""

from torch import Tensor, nn


class GatedConvolution(nn.Module):
    """Mixes each token with the few before it."""

    def __init__(self, width: int, reach: int = 4) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.convolution = nn.Conv1d(width, 2 * width, reach, padding=reach - 1)

    def forward(self, tokens: Tensor) -> Tensor:
        mixed = self.convolution(self.norm(tokens).mT)[..., : tokens.shape[1]].mT
        return tokens + nn.functional.glu(mixed)
