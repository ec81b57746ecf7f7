"""Colour jitter for both trainers, and the crops that train a segmenter."""

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from gkd_offline.data.classes import IGNORE
from gkd_offline.data.description import Protocol
from gkd_offline.data.images import MEAN_COLOUR, Pixels
from gkd_offline.data.tiles import MappedImage
from gkd_offline.devices.runtime import full_precision

LUMA = np.array([0.299, 0.587, 0.114])
_GREY_AXIS_CROSS = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / np.sqrt(3)
DOMINANT_SHARE = 0.75


def colour_jitter(rng: np.random.Generator) -> NDArray[np.float32]:
    """A (3, 4) affine map of RGB. Brightness, contrast, saturation and hue each change half of the time."""
    brightness, contrast, saturation, hue = rng.uniform(-1, 1, 4) * (rng.random(4) < 0.5)
    identity, angle = np.eye(3), np.radians(36) * hue
    saturate = identity + 0.5 * saturation * (identity - LUMA)
    turn = np.cos(angle) * identity + (1 - np.cos(angle)) / 3 + np.sin(angle) * _GREY_AXIS_CROSS
    matrix = (1 + 0.5 * contrast) * turn @ saturate
    return np.column_stack([matrix, matrix @ np.full(3, 32 * brightness)]).astype(np.float32)


def apply_colour(pixels: Tensor, maps: Tensor) -> Tensor:
    """Apply (B, 3, 4) colour maps to (B, 3, H, W) pixels, on their device."""
    with full_precision(pixels.device):
        return torch.baddbmm(maps[..., 3:], maps[..., :3], pixels.flatten(2).float()).clamp_(0, 255).view(pixels.shape)


def random_crop(
    image: Image.Image | MappedImage,
    labels: NDArray[np.uint8],
    crop: int,
    short_side: int | None,
    rng: np.random.Generator,
) -> tuple[Pixels, NDArray[np.uint8]]:
    """Scale by 0.5 to 2, cut a crop that no class dominates, flip, and pad with ignored pixels."""
    width, height = Protocol(short_side).seen_size(image.size, rng.uniform(0.5, 2))
    size = min(crop, width), min(crop, height)
    across, down = image.width / width, image.height / height
    # Only the crop is ever resampled, so a tile on the disk is read only there.
    for _ in range(10):
        left, top = int(rng.integers(width - size[0] + 1)), int(rng.integers(height - size[1] + 1))
        rows = ((top + 0.5 + np.arange(size[1])) * down).astype(np.intp)
        columns = ((left + 0.5 + np.arange(size[0])) * across).astype(np.intp)
        counts = np.bincount(labels[np.ix_(rows[::4], columns[::4])].ravel(), minlength=IGNORE)[:IGNORE]
        if counts.max() < DOMINANT_SHARE * counts.sum():
            break
    right, low = min(image.width, (left + size[0]) * across), min(image.height, (top + size[1]) * down)
    cut = np.asarray(image.resize(size, Image.Resampling.BILINEAR, (left * across, top * down, right, low)))
    direction = -1 if rng.random() < 0.5 else 1
    pixels, target = np.full((crop, crop, 3), MEAN_COLOUR, np.uint8), np.full((crop, crop), IGNORE, np.uint8)
    pixels[: size[1], : size[0]] = cut[:, ::direction]
    target[: size[1], : size[0]] = labels[np.ix_(rows, columns[::direction])]
    return pixels, target
