"""The masked-attention decoder, which turns queries into a class and a mask embedding each."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gkd_offline.devices.casting import lowered
from gkd_offline.encoders.encoder import as_tokens, resize_map
from gkd_offline.heads.mask2former.levels import Levels
from gkd_offline.heads.mask2former.parts import LEVELS, Dimensions, FeedForward, init_xavier


class Attention(nn.Module):
    """Multi-head attention with a residual and a norm after it."""

    def __init__(self, size: Dimensions) -> None:
        super().__init__()
        self.heads = size.heads
        self.query, self.key, self.value, self.out = (nn.Linear(size.width, size.width) for _ in range(4))
        self.norm = nn.LayerNorm(size.width)

    def forward(
        self, queries: Tensor, placed: Tensor, keys: Tensor, values: Tensor, allowed: Tensor | None = None
    ) -> Tensor:
        """`placed` are the queries with their positions."""
        projected = (self.query(placed), self.key(keys), self.value(values))
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in projected)
        attended = F.scaled_dot_product_attention(query, key, value, attn_mask=allowed)
        return self.norm(queries + self.out(attended.transpose(1, 2).flatten(2)))


class QueryLayer(nn.Module):
    def __init__(self, size: Dimensions) -> None:
        super().__init__()
        self.cross, self.mutual = Attention(size), Attention(size)
        self.feed_forward = FeedForward(size.width, size.query_hidden)
        init_xavier(self)

    def forward(self, queries: Tensor, positions: Tensor, keys: Tensor, values: Tensor, allowed: Tensor) -> Tensor:
        queries = self.cross(queries, lowered(queries) + positions, keys, values, allowed)
        values = lowered(queries)
        placed = values + positions
        return self.feed_forward(self.mutual(queries, placed, placed, values))


class QueryDecoder(nn.Module):
    def __init__(self, size: Dimensions, classes: int) -> None:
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
        values = [lowered(level + embed) for level, embed in zip(tokens, self.level_embed, strict=True)]
        split = lowered(levels.positions).split(levels.counts)
        keys = [value + position for value, position in zip(values, split, strict=True)]
        # A mask is linear in the features, so shrinking them once replaces shrinking 100 masks a layer.
        shrunk = [lowered(as_tokens(resize_map(features.detach(), grid))) for grid in levels.grids]
        states = [self.query_embed.expand(features.shape[0], -1, -1)]
        positions = lowered(self.position_embed).expand_as(states[0])
        for number, layer in enumerate(self.layers):
            level = number % LEVELS
            states.append(
                layer(states[-1], positions, keys[level], values[level], self._allowed(states[-1], shrunk[level]))
            )
        # The embeddings are made again here, so that one backward pass serves all layers.
        normed = lowered(self.norm(torch.stack(states, 1)))
        return self.classify(normed), self.to_mask(normed)

    def _allowed(self, queries: Tensor, features: Tensor) -> Tensor:
        """(B, 1, Q, N): the tokens in each query's mask, or all of them if it is empty."""
        inside = self.to_mask(self.norm(queries.detach())).detach() @ features.mT >= 0
        return (inside == inside.any(-1, keepdim=True))[:, None]
