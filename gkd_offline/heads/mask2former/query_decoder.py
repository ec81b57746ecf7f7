"""The masked-attention decoder, which turns queries into a class and a mask embedding each."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gkd_offline.encoders.encoder import as_tokens, resize_map
from gkd_offline.heads.mask2former.levels import Levels
from gkd_offline.heads.mask2former.parts import LEVELS, FeedForward, Size, init_xavier


class Attention(nn.Module):
    """Multi-head attention with a residual and a norm after it."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.heads = size.heads
        self.query, self.key, self.value, self.out = (nn.Linear(size.width, size.width) for _ in range(4))
        self.norm = nn.LayerNorm(size.width)

    def forward(
        self, queries: Tensor, positions: Tensor, keys: Tensor, values: Tensor, allowed: Tensor | None = None
    ) -> Tensor:
        projected = (self.query(queries + positions), self.key(keys), self.value(values))
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in projected)
        attended = F.scaled_dot_product_attention(query, key, value, attn_mask=allowed)
        return self.norm(queries + self.out(attended.transpose(1, 2).flatten(2)))


class QueryLayer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.cross, self.mutual = Attention(size), Attention(size)
        self.feed_forward = FeedForward(size.width, size.query_hidden)
        init_xavier(self)

    def forward(self, queries: Tensor, positions: Tensor, keys: Tensor, values: Tensor, allowed: Tensor) -> Tensor:
        queries = self.cross(queries, positions, keys, values, allowed)
        return self.feed_forward(self.mutual(queries, positions, queries + positions, queries))


class QueryDecoder(nn.Module):
    def __init__(self, size: Size, classes: int) -> None:
        super().__init__()
        width = size.width
        self.query_embed = nn.Parameter(torch.randn(size.queries, width))
        self.position_embed = nn.Parameter(torch.randn(size.queries, width))
        self.level_embed = nn.Parameter(torch.randn(LEVELS, width))
        self.layers = nn.ModuleList(QueryLayer(size) for _ in range(size.query_layers))
        self.norm = nn.LayerNorm(width)
        self.classify = nn.Linear(width, classes + 1)
        self.to_mask = nn.Sequential(
            nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)
        )

    def forward(self, features: Tensor, tokens: list[Tensor], levels: Levels) -> tuple[Tensor, Tensor]:
        """Class logits (B, L, Q, K + 1) and mask embeddings (B, L, Q, C), before and after each layer."""
        values = [level + embed.to(level.dtype) for level, embed in zip(tokens, self.level_embed, strict=True)]
        split = levels.positions.to(tokens[0].dtype).split(levels.counts)
        keys = [value + position for value, position in zip(values, split, strict=True)]
        # A mask is linear in the features, so shrinking them once replaces shrinking 100 masks a layer.
        shrunk = [as_tokens(resize_map(features.detach(), grid)) for grid in levels.grids]
        queries = self.query_embed.expand(features.shape[0], -1, -1)
        normed = [self.norm(queries)]
        embeddings = [self.to_mask(normed[-1])]
        for number, layer in enumerate(self.layers):
            level = number % LEVELS
            allowed = embeddings[-1].detach() @ shrunk[level].mT >= 0
            allowed = allowed | ~allowed.any(-1, keepdim=True)
            queries = layer(queries, self.position_embed, keys[level], values[level], allowed[:, None])
            normed.append(self.norm(queries))
            embeddings.append(self.to_mask(normed[-1]))
        return self.classify(torch.stack(normed, 1)), torch.stack(embeddings, 1)
