"""The sizes of Mask2Former, and the small layers that both of its decoders use."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

LEVELS = 3


@dataclass(frozen=True)
class Dimensions:
    width: int = 256
    heads: int = 8
    points: int = 4
    pixel_layers: int = 6
    pixel_hidden: int = 1024
    queries: int = 100
    query_layers: int = 9
    query_hidden: int = 2048


class FeedForward(nn.Module):
    """A two-layer network with a residual and a norm after it."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up, self.down, self.norm = (nn.Linear(width, hidden), nn.Linear(hidden, width), nn.LayerNorm(width))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.norm(tokens + self.down(F.relu(self.up(tokens))))


def init_xavier(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
