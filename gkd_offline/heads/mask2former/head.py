"""The whole head, and what it predicts."""

from typing import NamedTuple

from torch import Tensor, nn

from gkd_offline.devices.runtime import full_precision
from gkd_offline.encoders.encoder import resize_map
from gkd_offline.heads.mask2former.parts import Size
from gkd_offline.heads.mask2former.pixel_decoder import PixelDecoder
from gkd_offline.heads.mask2former.query_decoder import QueryDecoder


class MaskPrediction(NamedTuple):
    """Masks stay factored: training needs few of the L x Q masks in full, and inference only the last Q."""

    classes: Tensor
    """(B, L, Q, K + 1) logits. The last class is "no object"."""
    embeddings: Tensor
    """(B, L, Q, C)"""
    features: Tensor
    """(B, C, h, w)"""

    def masks(self, layer: int = -1) -> Tensor:
        """(B, Q, h, w) logits."""
        return (self.embeddings[:, layer] @ self.features.flatten(2)).unflatten(-1, self.features.shape[2:])

    def scores(self, side: int | None = None) -> Tensor:
        """(B, K, h, w) class scores. With `side`, the masks are first resized to it."""
        masks = resize_map(self.masks(), side) if side else self.masks()
        classes = self.classes[:, -1].float().softmax(-1)[..., :-1]
        with full_precision(masks.device):
            return (classes.mT @ masks.float().sigmoid().flatten(2)).unflatten(-1, masks.shape[2:])


class Mask2Former(nn.Module):
    def __init__(self, size: Size, channels: list[int], grid: int, classes: int) -> None:
        """The encoder's four maps are resized to 4, 2, 1 and 0.5 times its token grid."""
        super().__init__()
        self.pixel_decoder = PixelDecoder(size, channels, [4 * grid, 2 * grid, grid, max(1, grid // 2)])
        self.query_decoder = QueryDecoder(size, self.pixel_decoder.sides, classes)

    def forward(self, maps: list[Tensor]) -> MaskPrediction:
        features, levels = self.pixel_decoder(maps)
        classes, embeddings = self.query_decoder(features, levels, self.pixel_decoder.positions)
        return MaskPrediction(classes, embeddings, features)
