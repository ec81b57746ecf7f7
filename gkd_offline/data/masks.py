"""The one mask reader: what a file stores, before any class is known."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gkd_offline.data.images import opened, stored_values
from gkd_offline.data.tiff import Tiff


class Stored(NamedTuple):
    values: NDArray[Any]
    """(H, W, 1) whole numbers, or (H, W, 3) channels at their full depth."""
    alpha: NDArray[Any] | None = None
    palette: NDArray[np.uint8] | None = None
    """(N, 3) colours, if the values are indices into them."""
    lossy: bool = False


def read_mask(path: Path) -> Stored:
    with opened(path) as image:
        values = stored_values(image, path)
        if values.shape[2] > 4 or (isinstance(image, Tiff) and image.bands in (2, 4) and not image.has_alpha):
            raise ValueError(f"it has {values.shape[2]} bands, and a mask has one value or colour for each pixel")
        if values.dtype.kind == "f" and not (np.isfinite(values).all() and (values == values.round()).all()):
            raise ValueError("a mask must hold whole numbers")
        if isinstance(image, Tiff):
            palette, lossy = image.palette, False
        else:
            colours = image.getpalette() if image.mode in ("P", "PA") else None
            palette, lossy = np.array(colours, np.uint8).reshape(-1, 3) if colours else None, image.format == "JPEG"
    if values.dtype.kind in "bf":
        values = values.astype(np.uint8 if values.dtype.kind == "b" else np.int64)
    if values.shape[2] in (2, 4):
        return Stored(values[..., :-1], values[..., -1], palette, lossy)
    return Stored(values, None, palette, lossy)
