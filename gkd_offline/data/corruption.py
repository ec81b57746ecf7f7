"""Strong changes of light, weather and sensor. A loader draws a few numbers, and the device does the work.

Nothing moves, so a clean view's tokens and labels still fit the changed one.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from gkd_offline.data.augment import LUMA, apply_colour
from gkd_offline.devices.loading import Batch
from gkd_offline.devices.runtime import full_precision

Corruption = dict[str, NDArray[np.float32]]
BLUR_REACH = 3
NOISE_TILE = 61  # A prime, so that its repeats never line up with patches.


def draw_corruption(rng: np.random.Generator, chance: float) -> Corruption:
    """With that chance, each of the changes is made half of the time."""
    strength = float(rng.random() < chance)

    def change(low: float, high: float, shape: tuple[int, ...] = (1, 1, 1)) -> NDArray[np.float64]:
        return strength * (rng.random() < 0.5) * rng.uniform(low, high, shape)

    exposure, balance = np.exp(change(np.log(0.25), np.log(1.5))), np.exp(change(-0.25, 0.25, (3, 1, 1)))
    blur = np.exp(-0.5 * (np.arange(-BLUR_REACH, BLUR_REACH + 1) / (change(0, 1.2, (1,)) + 1e-3)) ** 2)
    parts = {
        "saturation": change(-0.7, 0.4),
        "haze": change(0, 0.4),
        "light": exposure * balance * np.exp(change(-0.6, 0.6, (1, 3, 3))),
        "gamma": np.exp(change(-0.45, 0.45)),
        "blur": blur / blur.sum(),
        "noise": change(0, 0.04) * rng.standard_normal((3, NOISE_TILE, NOISE_TILE), np.float32),
    }
    return {name: part.astype(np.float32) for name, part in parts.items()}


def stack_corruptions(corruptions: Sequence[Corruption]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(np.stack([own[name] for own in corruptions])) for name in corruptions[0]}


def corrupt(pixels: Tensor, changes: dict[str, Tensor]) -> Tensor:
    """(B, 3, H, W) pixels in 0..255, in the order in which light meets a scene, the air, a lens and a sensor."""
    count, _, height, width = pixels.shape
    with full_precision(pixels.device):
        image = pixels.float().contiguous() / 255
        grey = sum(float(share) * channel for share, channel in zip(LUMA, image.split(1, 1), strict=True))
        image = image + changes["saturation"] * (image - grey)
        image = image + changes["haze"] * (0.8 - image)
        image = image * F.interpolate(changes["light"], (height, width), mode="bilinear", align_corners=True)
        image = image.clamp(0, 1) ** changes["gamma"]
        kernels = changes["blur"].repeat_interleave(3, 0)
        planes = F.pad(image.reshape(1, -1, height, width), (BLUR_REACH,) * 4, mode="replicate")
        for kernel in (kernels[:, None, None, :], kernels[:, None, :, None]):
            planes = F.conv2d(planes, kernel, groups=len(kernels))
        noise = changes["noise"].repeat(1, 1, -(-height // NOISE_TILE), -(-width // NOISE_TILE))
        return (planes.view(count, 3, height, width) + noise[..., :height, :width]).clamp(0, 1) * 255


def student_input(pixels: Tensor, batch: Batch) -> Tensor:
    """The pixels under the batch's "colour" jitter and its "corruption", where it has them."""
    if "colour" in batch:
        pixels = apply_colour(pixels, batch["colour"])
    return corrupt(pixels, batch["corruption"]) if "corruption" in batch else pixels
