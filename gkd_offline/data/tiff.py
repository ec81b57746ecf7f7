"""TIFF files as microscopes and satellites write them: any depth, any number of bands, channels as pages."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import EXTRASAMPLE, PHOTOMETRIC

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MAX_BYTES = 4 << 30


def is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in _SIGNATURES


class Tiff:
    """The first picture of a file, at its full resolution."""

    def __init__(self, file: tifffile.TiffFile) -> None:
        if not file.series:
            raise ValueError("it holds no picture")
        self._series = file.series[0]
        self._page: Any = self._series.keyframe
        self._axes = dict(zip(self._series.axes, self._series.shape, strict=True))
        if (alike := sum(series.shape == self._series.shape for series in file.series)) > 1:
            self._axes["I"] = alike  # Pages that were written one by one.
        self._orientation = int(self._page.tags.valueof("Orientation", 1))
        self.bands = math.prod(length for axis, length in self._axes.items() if axis not in "YX")
        self.turned = self._orientation > 4

    @property
    def size(self) -> tuple[int, int]:
        width, height = self._page.imagewidth, self._page.imagelength
        return (height, width) if self.turned else (width, height)

    @property
    def has_alpha(self) -> bool:
        return bool({EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA} & set(self._page.extrasamples))

    @property
    def is_ordinary(self) -> bool:
        """One page that holds colours of 8 bits or fewer, and no bands beside them."""
        page = self._page
        colours = 3 if page.photometric == PHOTOMETRIC.RGB else 1
        raw = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
        plain = self._series.dtype in (np.uint8, np.bool_) and self.bands == page.samplesperpixel
        return plain and (not raw or self.bands == colours)

    @property
    def palette(self) -> NDArray[np.uint8] | None:
        """(N, 3) colours of the indices."""
        if self._page.photometric != PHOTOMETRIC.PALETTE:
            return None
        colours = self._page.colormap.T
        return (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)

    def values(self) -> NDArray[Any]:
        """(H, W, bands) as stored, and upright."""
        if pages := [length for axis, length in self._axes.items() if axis not in "YXSC" and length > 1]:
            raise ValueError(f"it is a stack of {math.prod(pages)} pages. Save each page as a file of its own")
        if self._series.nbytes > MAX_BYTES:
            raise ValueError(f"its {self.bands} bands are over the limit of {MAX_BYTES >> 30} GB. Cut it into tiles")
        places = [self._series.axes.index(axis) for axis in "YX"]
        values = np.moveaxis(self._series.asarray(), places, (0, 1))
        values = values.reshape(*values.shape[:2], -1)
        values = values.swapaxes(0, 1) if self.turned else values
        down = -1 if self._orientation in (3, 4, 7, 8) else 1
        across = -1 if self._orientation in (2, 3, 6, 7) else 1
        return values[::down, ::across]


@contextmanager
def open_tiff(path: Path, data: bytes | None) -> Iterator[Tiff]:
    with tifffile.TiffFile(path if data is None else io.BytesIO(data)) as file:
        yield Tiff(file)
