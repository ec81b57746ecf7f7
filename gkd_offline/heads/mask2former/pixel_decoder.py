"""The pixel decoder: deformable attention over three coarse levels, then one step up to the finest."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gkd_offline.encoders.encoder import as_map, as_tokens, resize_map
from gkd_offline.heads.mask2former.deformable import DeformableAttention
from gkd_offline.heads.mask2former.parts import LEVELS, FeedForward, Size, init_xavier, sine_positions

GROUPS = 32


class PixelLayer(nn.Module):
    def __init__(self, size: Size, sides: list[int]) -> None:
        super().__init__()
        self.attention = DeformableAttention(size, sides)
        self.norm = nn.LayerNorm(size.width)
        self.feed_forward = FeedForward(size.width, size.pixel_hidden)
        init_xavier(self.feed_forward)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.feed_forward(self.norm(tokens + self.attention(tokens, positions)))


class Projection(nn.Module):
    """A 1x1 convolution, a resize and a group norm.

    The paper resizes first. The two commute, and this order projects up to 16 times fewer pixels.
    """

    def __init__(self, channels: int, width: int, side: int, bias: bool) -> None:
        super().__init__()
        self.side = side
        self.conv, self.norm = nn.Conv2d(channels, width, 1, bias=bias), nn.GroupNorm(GROUPS, width)

    def forward(self, maps: Tensor) -> Tensor:
        return self.norm(resize_map(self.conv(maps), self.side))


class PixelDecoder(nn.Module):
    positions: Tensor

    def __init__(self, size: Size, channels: list[int], sides: list[int]) -> None:
        """`channels` and `sides` describe the four levels, from fine to coarse."""
        super().__init__()
        self.sides = sides[:0:-1]
        coarse = zip(channels[:0:-1], self.sides, strict=True)
        self.inputs = nn.ModuleList(Projection(count, size.width, side, True) for count, side in coarse)
        self.level_embed = nn.Parameter(torch.randn(LEVELS, size.width))
        self.layers = nn.ModuleList(PixelLayer(size, self.sides) for _ in range(size.pixel_layers))
        self.lateral = Projection(channels[0], size.width, sides[0], False)
        self.merge = nn.Conv2d(size.width, size.width, 3, padding=1, bias=False)
        self.merge_norm = nn.GroupNorm(GROUPS, size.width)
        self.out = nn.Conv2d(size.width, size.width, 1)
        positions = torch.cat([sine_positions(side, size.width) for side in self.sides])
        self.register_buffer("positions", positions, persistent=False)

    def forward(self, maps: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Four maps to the (B, C, h, w) mask features and the three levels' tokens, from coarse to fine."""
        counts = [side * side for side in self.sides]
        projected = [project(level) for project, level in zip(self.inputs, maps[:0:-1], strict=True)]
        tokens = torch.cat([as_tokens(level) for level in projected], 1)
        levels = zip(self.positions.split(counts), self.level_embed, strict=True)
        positions = torch.cat([position + embedding for position, embedding in levels]).to(tokens.dtype)
        for layer in self.layers:
            tokens = layer(tokens, positions)
        outputs = tokens.split(counts, 1)
        finest = self.lateral(maps[0]) + resize_map(as_map(outputs[-1], self.sides[-1]), self.lateral.side)
        return self.out(F.relu(self.merge_norm(self.merge(finest)))), list(outputs)
