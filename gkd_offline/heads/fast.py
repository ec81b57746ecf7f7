"""Near the cost of a linear head, with edges that follow the pixels.

Classes are decided from the tokens alone. The pixels only say which neighbours belong together: a head that may read
classes from them learns the look of its training domain.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gkd_offline.encoders.encoder import Features, as_map, resize_map
from gkd_offline.heads.head import EncoderShape, Head

CELLS = 2
"""A token gives scores to CELLS x CELLS parts of its patch."""
DETAIL_GAIN = 0.3
PIXEL_CENTRE, PIXEL_SPREAD = 115, 58


class FastHead(Head):
    lr_gain = 3

    def __init__(self, encoder: EncoderShape, classes: int) -> None:
        super().__init__()
        self.classify = nn.Linear(encoder.width, classes)
        self.detail = nn.Linear(encoder.width, classes * CELLS**2, bias=False)
        for weight in (self.classify.weight, self.detail.weight):
            nn.init.zeros_(weight)
        self.halve = nn.Sequential(nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU())
        self.coarse_look = nn.Sequential(nn.Conv2d(16, 24, 4, 2, 1), nn.ReLU(), nn.Conv2d(24, 12, 3, 1, 1))
        self.fine_look = nn.Conv2d(16, 4, 1)
        self.wide, self.near, self.fine = Smoothing(2), Smoothing(1), Smoothing(1)

    @staticmethod
    def normalised(tokens: Tensor) -> Tensor:
        return F.layer_norm(tokens, tokens.shape[-1:])

    def forward(self, features: Features) -> Tensor:
        """Logits at half of the pixels' resolution."""
        tokens = self.normalised(features.tokens[:, 1:])
        detail = F.pixel_shuffle(as_map(self.detail(tokens), features.grid).float(), CELLS)
        logits = resize_map(as_map(self.classify(tokens), features.grid).float(), detail.shape[2:])
        halved = self.halve((features.pixels.float() - PIXEL_CENTRE) / PIXEL_SPREAD)
        coarse, fine = (look(halved).float().contiguous() for look in (self.coarse_look, self.fine_look))
        return self.fine(self.near(self.wide(logits + DETAIL_GAIN * detail, coarse), coarse), fine)


class Smoothing(nn.Module):
    """Each cell averages the scores of its 3 x 3 neighbours, by how alike they look."""

    def __init__(self, dilation: int) -> None:
        super().__init__()
        self.dilation, self.bias = dilation, nn.Parameter(torch.zeros(9))

    def forward(self, scores: Tensor, look: Tensor) -> Tensor:
        """Scores (B, K, ...) are resized to the (B, E, h, w) embedding of the pixels first."""
        distances = torch.stack([(other - look).square().sum(1) for other in self._neighbours(look)], 1)
        weights = (self.bias[:, None, None] - distances).softmax(1).split(1, 1)
        first, *others = self._neighbours(resize_map(scores, look.shape[2:]).contiguous())
        total = first * weights[0]
        for other, weight in zip(others, weights[1:], strict=True):
            total = torch.addcmul(total, other, weight)
        return total

    def _neighbours(self, maps: Tensor) -> list[Tensor]:
        (height, width), offsets = maps.shape[2:], (0, self.dilation, 2 * self.dilation)
        padded = F.pad(maps, (self.dilation,) * 4, mode="replicate")
        return [padded[..., top : top + height, left : left + width] for top in offsets for left in offsets]
