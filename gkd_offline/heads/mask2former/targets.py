"""The masks that some images' labels ask for, and reading maps at points."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gkd_offline.data.classes import IGNORE
from gkd_offline.heads.head import Labels


def sample_points(maps: Tensor, points: Tensor, mode: str = "bilinear", padding: str = "zeros") -> Tensor:
    """(B, C, H, W) maps at (B, P, 2) points, whose x and y run from -1 to 1: (B, C, P)."""
    return F.grid_sample(maps, points[:, :, None], mode, padding, align_corners=False).squeeze(-1)


class Targets(NamedTuple):
    """A mask for each class of an image, padded to the T of the image with the most."""

    classes: Tensor
    """(B, T)"""
    masks: Tensor
    """(B, T, H, W)"""
    valid: Tensor
    """(B, 1, H, W): 1 where a pixel counts."""
    counts: list[int]
    generators: list[torch.Generator]
    """An image's points come from its own, so they do not depend on the other images."""

    def valid_at(self, points: Tensor) -> Tensor:
        return sample_points(self.valid, points, "nearest", "border")

    def random_points(self, layers: int, count: int) -> Tensor:
        """(B * T * L, count, 2)"""
        drawn = [
            torch.rand(masks, layers, count, 2, generator=generator, device=self.masks.device)
            for masks, generator in zip(self.counts, self.generators, strict=True)
        ]
        points = drawn[0] if len(drawn) == 1 else pad_sequence(drawn, batch_first=True)
        return points.flatten(0, -3).mul_(2).sub_(1)


def targets_of(labels: Labels, ignored_as_negative: bool) -> Targets:
    pixels, classes = labels.pixels[:, None], pad_sequence(labels.present, batch_first=True)
    return Targets(
        classes,
        masks=(pixels == classes[:, :, None, None]).float(),
        valid=((pixels != IGNORE) | ignored_as_negative).float(),
        counts=[len(own) for own in labels.present],
        generators=[torch.Generator(pixels.device).manual_seed(seed) for seed in labels.seeds],
    )
