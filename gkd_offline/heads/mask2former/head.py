"""The whole head, in two sizes."""

import torch
from torch import Tensor

from gkd_offline.devices.casting import with_weights_cast
from gkd_offline.devices.runtime import full_precision
from gkd_offline.encoders.encoder import Features, resize_map
from gkd_offline.heads.head import EncoderShape, Head, Labels
from gkd_offline.heads.mask2former.loss import mask_loss, mask_tally, point_count
from gkd_offline.heads.mask2former.parts import Dimensions
from gkd_offline.heads.mask2former.pixel_decoder import FINEST, PixelDecoder
from gkd_offline.heads.mask2former.prediction import MaskPrediction
from gkd_offline.heads.mask2former.query_decoder import QueryDecoder


class Mask2Former(Head):
    size = Dimensions()
    reads_maps = True
    light = False
    undecayed = ("query_embed", "position_embed", "level_embed")

    def __init__(
        self, encoder: EncoderShape, classes: int, upsample_masks: bool = False, ignored_as_negative: bool = False
    ) -> None:
        super().__init__()
        self.patch, self.upsample_masks, self.ignored_as_negative = encoder.patch, upsample_masks, ignored_as_negative
        self.pixel_decoder = PixelDecoder(self.size, encoder.map_widths)
        self.query_decoder = QueryDecoder(self.size, classes)

    def forward(self, features: Features) -> MaskPrediction:
        pixels, tokens, levels = with_weights_cast(self.pixel_decoder, features.maps, features.grid)
        classes, embeddings = with_weights_cast(self.query_decoder, pixels, tokens, levels)
        return MaskPrediction(classes, embeddings, pixels)

    def scores(self, output: MaskPrediction) -> Tensor:
        masks = output.masks()
        if self.upsample_masks:
            masks = resize_map(masks, [side // FINEST * self.patch for side in masks.shape[2:]])
        classes = output.classes[:, -1].float().softmax(-1)[..., :-1]
        with full_precision(masks.device):
            return (classes.mT @ masks.float().sigmoid().flatten(2)).unflatten(-1, masks.shape[2:])

    def probabilities(self, scores: Tensor) -> Tensor:
        scores = scores + torch.finfo(scores.dtype).eps
        return scores / scores.sum(1, keepdim=True)

    def comparable(self, scores: Tensor) -> Tensor:
        return scores

    def tally(self, labels: Labels) -> Tensor:
        return mask_tally(labels, self.size.queries)

    def loss(self, output: MaskPrediction, labels: Labels, tally: Tensor) -> dict[str, Tensor]:
        return mask_loss(output, labels, tally, point_count(labels.pixels[0].numel()), self.ignored_as_negative)


class Mask2FormerLite(Mask2Former):
    size = Dimensions(
        width=128, heads=4, pixel_layers=2, pixel_hidden=512, queries=50, query_layers=3, query_hidden=512
    )
