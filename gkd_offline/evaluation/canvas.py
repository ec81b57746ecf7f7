"""Collecting an image's scores, pass by pass, into its labels or whatever else is decided from them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gkd_offline.evaluation.bands import Decide, Size, resized_bands


class Look(NamedTuple):
    """One scale of an image, perhaps mirrored."""

    pixels: Tensor
    """(3, h, w), mirrored already."""
    mirrored: bool


class Window(NamedTuple):
    look: int
    top: int = 0
    left: int = 0


class Canvas:
    """The model runs on each of `windows()`, and `add` takes their scores in that order. Then `result` is whole."""

    result: NDArray[Any]

    def __init__(self, scales: Sequence[Tensor], flip: bool, size: Size, decide: Decide) -> None:
        """`scales` are (3, h, w) pixels on the device. `size` is that of the result."""
        self.size, self._decide = size, decide
        sides = (False, True) if flip else (False,)
        self.looks = [Look(pixels.flip(2) if mirrored else pixels, mirrored) for pixels in scales for mirrored in sides]

    def windows(self) -> Iterator[tuple[Window, Tensor]]:
        raise NotImplementedError

    def add(self, window: Window, scores: Tensor) -> bool:
        """Take a window's (K, h, w) scores. Returns whether it was the last."""
        raise NotImplementedError

    def _paint(self, rows: slice, scores: Sequence[Tensor]) -> None:
        """Decide a band from each look's scores for it. Bands come from the top down."""
        upright = (own.flip(2) if look.mirrored else own for look, own in zip(self.looks, scores, strict=True))
        first, *others = upright
        decided = self._decide(sum(others, first))
        if rows.start == 0:
            self.result = np.empty((*decided.shape[:-2], *self.size[::-1]), decided.dtype)
        self.result[..., rows, :] = decided


class WholeImage(Canvas):
    """Each look is one pass. Its scores are resized once, from the head's resolution to the result's."""

    def __init__(self, scales: Sequence[Tensor], flip: bool, size: Size, decide: Decide) -> None:
        super().__init__(scales, flip, size, decide)
        self._scores: list[Tensor] = []

    def windows(self) -> Iterator[tuple[Window, Tensor]]:
        return ((Window(number), look.pixels) for number, look in enumerate(self.looks))

    def add(self, window: Window, scores: Tensor) -> bool:
        self._scores.append(scores)
        if len(self._scores) < len(self.looks):
            return False
        for band in zip(*(resized_bands(own, self.size) for own in self._scores), strict=True):
            self._paint(band[0][0], [own for _, own in band])
        return True
