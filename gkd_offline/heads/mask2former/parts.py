"""The sizes of Mask2Former, and the small layers that both of its decoders use."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LEVELS = 3


@dataclass(frozen=True)
class Size:
    width: int = 256
    heads: int = 8
    points: int = 4
    pixel_layers: int = 6
    pixel_hidden: int = 1024
    queries: int = 100
    query_layers: int = 9
    query_hidden: int = 2048


SIZES = {
    "mask2former": Size(),
    "mask2former-lite": Size(
        width=128, heads=4, pixel_layers=2, pixel_hidden=512, queries=50, query_layers=3, query_hidden=512
    ),
}


def sine_positions(side: int, width: int) -> Tensor:
    """(side * side, width) fixed encodings: half of the channels for the row, half for the column."""
    angle = torch.arange(1, side + 1) / (side + 1e-6) * 2 * math.pi
    phase = angle[:, None] / 10000 ** (torch.arange(0, width // 2, 2) / (width // 2))
    line = torch.stack([phase.sin(), phase.cos()], -1).flatten(1)
    return torch.cat([line.repeat_interleave(side, 0), line.repeat(side, 1)], 1)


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
