"""Pictures of features and of predictions."""

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from gkd_offline.data.classes import IGNORE, Classes


def pca_colours(teacher: Tensor, student: Tensor, grid: int) -> tuple[Tensor, Tensor]:
    """Each model's own top three components of (B, N, C) patches, as (B, 3, grid, grid) uint8 colours.

    Components have no natural order or sign, so the student's are turned to match the teacher's best.
    """
    wanted, found = _components(teacher), _components(student)
    left, _, right = torch.linalg.svd(found.mT @ wanted)
    pictures = ((parts * 56 + 128).clamp(0, 255).byte() for parts in (wanted, found @ left @ right))
    first, second = (picture.mT.unflatten(-1, (grid, grid)) for picture in pictures)
    return first, second


def _components(patches: Tensor) -> Tensor:
    patches = patches.float().cpu()
    left = torch.linalg.svd(patches - patches.mean(1, keepdim=True), full_matrices=False).U[..., :3]
    return torch.nn.functional.pad(left, (0, 3 - left.shape[-1])) * patches.shape[1] ** 0.5


def with_palette(labels: NDArray[np.uint8], classes: Classes) -> Image.Image:
    """A picture whose values are the classes' indices and whose colours are theirs. Unlabelled pixels are black."""
    palette = np.zeros((IGNORE + 1, 3), np.uint8)
    palette[: len(classes.names)] = classes.palette()
    picture = Image.fromarray(labels)
    picture.putpalette(palette.tobytes())
    return picture


def overlay(image: Image.Image, labels: NDArray[np.uint8], classes: Classes) -> Image.Image:
    """(H, W) classes or (H, W, 3) colours, half transparent, over an image."""
    coloured = with_palette(labels, classes) if labels.ndim == 2 else Image.fromarray(labels)
    return Image.blend(image, coloured.resize(image.size, Image.Resampling.NEAREST).convert("RGB"), 0.55)
