"""The pixel decoder: deformable attention over three coarse levels, then one step up to the finest."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gkd_offline.devices.casting import lowered
from gkd_offline.encoders.encoder import Grid, as_map, as_tokens, resize_map
from gkd_offline.heads.mask2former.deformable import DeformableAttention
from gkd_offline.heads.mask2former.levels import Levels, levels_of
from gkd_offline.heads.mask2former.parts import LEVELS, Dimensions, FeedForward, init_xavier

GROUPS = 32
FINEST = 4
"""The masks' resolution, as a multiple of the encoder's grid."""


class PixelLayer(nn.Module):
    def __init__(self, size: Dimensions) -> None:
        super().__init__()
        self.attention = DeformableAttention(size)
        self.norm = nn.LayerNorm(size.width)
        self.feed_forward = FeedForward(size.width, size.pixel_hidden)
        init_xavier(self.feed_forward)

    def forward(self, tokens: Tensor, positions: Tensor, levels: Levels) -> Tensor:
        return self.feed_forward(self.norm(tokens + self.attention(tokens, positions, levels)))


class Adapter(nn.Module):
    """A 1x1 convolution, a resize and a group norm.

    The paper resizes first. The two commute, and this order projects up to 16 times fewer pixels.
    """

    def __init__(self, channels: int, width: int, bias: bool) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(channels, width, 1, bias=bias), nn.GroupNorm(GROUPS, width)

    def forward(self, maps: Tensor, grid: Grid) -> Tensor:
        return self.norm(resize_map(self.conv(maps), grid))


class PixelDecoder(nn.Module):
    def __init__(self, size: Dimensions, channels: list[int]) -> None:
        """`channels` are those of the encoder's four maps, from shallow to deep."""
        super().__init__()
        self.inputs = nn.ModuleList(Adapter(count, size.width, True) for count in channels[:0:-1])
        self.level_embed = nn.Parameter(torch.randn(LEVELS, size.width))
        self.layers = nn.ModuleList(PixelLayer(size) for _ in range(size.pixel_layers))
        self.lateral = Adapter(channels[0], size.width, False)
        self.merge = nn.Conv2d(size.width, size.width, 3, padding=1, bias=False)
        self.merge_norm = nn.GroupNorm(GROUPS, size.width)
        self.out = nn.Conv2d(size.width, size.width, 1)

    def forward(self, maps: list[Tensor], grid: Grid) -> tuple[Tensor, list[Tensor], Levels]:
        """The (B, C, h, w) mask features, and the three levels' (B, N, C) tokens, from coarse to fine."""
        levels = levels_of(grid, self.level_embed.shape[1], maps[0].device)
        inputs = zip(self.inputs, maps[:0:-1], levels.grids, strict=True)
        tokens = torch.cat([as_tokens(adapt(level, size)) for adapt, level, size in inputs], 1)
        places = zip(levels.positions.split(levels.counts), self.level_embed, strict=True)
        positions = lowered(torch.cat([position + embedding for position, embedding in places]))
        for layer in self.layers:
            tokens = layer(tokens, positions, levels)
        outputs, finest = list(tokens.split(levels.counts, 1)), (FINEST * grid[0], FINEST * grid[1])
        merged = self.lateral(maps[0], finest) + resize_map(as_map(outputs[-1], levels.grids[-1]), finest)
        return self.out(F.relu(self.merge_norm(self.merge(merged)))), outputs, levels
