"""Batches of labelled crops, and a segmenter with its loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gkd_offline.data.augment import apply_colour, colour_jitter, random_crop
from gkd_offline.data.checks import read_pair
from gkd_offline.data.classes import IGNORE
from gkd_offline.data.labels import LabelMap
from gkd_offline.data.listing import Pair
from gkd_offline.encoders.teacher import Teacher
from gkd_offline.heads.mask2former.head import MaskPrediction
from gkd_offline.heads.mask2former.loss import linear_loss, mask_loss, point_count
from gkd_offline.heads.segmenter import Segmenter
from gkd_offline.losses.qsd import DistillationLoss
from gkd_offline.training.sampler import Draw


@dataclass(frozen=True)
class CropMaker:
    samples: Sequence[tuple[Pair, LabelMap]]
    crop: int
    short_side: int | None
    seed: int

    def __call__(self, draws: list[Draw]) -> dict[str, Any]:
        pixels, labels, colours = [], [], []
        for draw in draws:
            rng = draw.generator(self.seed)
            crop, target = random_crop(*read_pair(*self.samples[draw.sample]), self.crop, self.short_side, rng)
            pixels.append(crop)
            labels.append(target)
            colours.append(colour_jitter(rng))
        return {
            "pixels": torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2),
            "labels": torch.from_numpy(np.stack(labels)),
            "colour": torch.from_numpy(np.stack(colours)),
            "present": [torch.from_numpy(np.flatnonzero(np.bincount(target.ravel())[:IGNORE])) for target in labels],
        }


class LiveDistillation(nn.Module):
    """The extra loss of single-stage training, on the very crops that the head learns from."""

    def __init__(self, teacher: Teacher, loss: DistillationLoss, weight: float) -> None:
        super().__init__()
        self.teacher, self.loss, self.weight = teacher, loss, weight

    def forward(self, pixels: Tensor, tokens: Tensor) -> Tensor:
        return self.weight * self.loss(tokens, None, self.teacher(pixels))["loss"]


class Supervised(nn.Module):
    def __init__(self, segmenter: Segmenter, ignored_as_negative: bool, distillation: LiveDistillation | None) -> None:
        super().__init__()
        self.segmenter, self.ignored_as_negative, self.distillation = (segmenter, ignored_as_negative, distillation)

    def forward(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        pixels = apply_colour(batch["pixels"], batch["colour"])
        features = self.segmenter.encode(pixels)
        output = self.segmenter.decode(features)
        if isinstance(output, MaskPrediction):
            points = point_count(self.segmenter.card.crop)
            losses = mask_loss(output, batch["labels"], batch["present"], points, self.ignored_as_negative)
        else:
            losses = linear_loss(output, batch["labels"])
        if self.distillation is not None:
            losses["distill"] = self.distillation(pixels, features.tokens)
            losses["loss"] = losses["loss"] + losses["distill"]
        return losses
