"""The forms in which Python callers hold a picture."""

import os
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from gkd_offline.data.images import read_image, to_rgb
from gkd_offline.errors import GkdError

Picture: TypeAlias = str | os.PathLike[str] | Image.Image | NDArray[Any] | Tensor
"""Arrays are (H, W, 3) as in Pillow, and tensors are (3, H, W) as in torchvision. Both are uint8 RGB."""
_CHANNELS = (1, 3, 4)


def is_batch(given: object) -> bool:
    return isinstance(given, np.ndarray | Tensor) and given.ndim == 4


def as_image(picture: Picture) -> Image.Image:
    if isinstance(picture, str | os.PathLike):
        return read_image(Path(picture).expanduser())
    if isinstance(picture, np.ndarray | Tensor):
        picture = _from_values(picture)
    if not isinstance(picture, Image.Image):
        raise GkdError(f"A picture is a path, a PIL image, an array or a tensor, not a {type(picture).__name__}.")
    if not all(picture.size):
        raise GkdError(f"A picture of {picture.width}x{picture.height} has no pixels.")
    return to_rgb(picture)


def _from_values(given: NDArray[Any] | Tensor) -> Image.Image:
    if (kind := str(given.dtype).removeprefix("torch.")) != "uint8":
        raise GkdError(
            f"A picture of {kind} values could have any range. Give uint8 RGB from 0 to 255, not normalised."
        )
    values = given.cpu().numpy() if isinstance(given, Tensor) else given
    if values.ndim == 3:
        first, last = values.shape[0] in _CHANNELS, values.shape[2] in _CHANNELS
        if first and (isinstance(given, Tensor) or not last):
            values = values.transpose(1, 2, 0)
        values = values[..., 0] if values.shape[2] == 1 else values
    if values.ndim != 2 and (values.ndim != 3 or values.shape[2] not in _CHANNELS):
        raise GkdError(
            f"A picture's shape is (H, W, 3), or (3, H, W) for a tensor. This one's is {tuple(given.shape)}."
        )
    return Image.fromarray(values)
