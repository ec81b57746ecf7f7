"""Sliding windows. Scores are merged in strips, so memory follows an image's width and not its area."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gkd_offline.evaluation.bands import Blend, Decide, Size, bands
from gkd_offline.evaluation.canvas import Canvas, Window


def window_starts(length: int, crop: int, stride: int) -> list[int]:
    last = max(0, length - crop)
    return [*range(0, last, stride), last]


def window_cover(length: int, crop: int, stride: int) -> Tensor:
    """How many windows hold each place along a side."""
    cover = torch.zeros(length)
    for start in window_starts(length, crop, stride):
        cover[start : start + crop] += 1
    return cover


class _Strip:
    """One look's summed scores, for the rows that are still needed."""

    def __init__(self, pixels: Tensor, crop: int, stride: int, size: Size) -> None:
        self.crop, (self.height, self.width) = crop, pixels.shape[1:]
        self.tops, self.lefts = (window_starts(length, crop, stride) for length in pixels.shape[1:])
        covers = (window_cover(length, crop, stride) for length in pixels.shape[1:])
        self.row_cover, self.column_cover = (cover.to(pixels.device, non_blocking=True) for cover in covers)
        self.blend = Blend.between(self.height, size[1])
        self.sums = self.row_cover.new_zeros(0)
        self.first_row = self.finished_rows = 0

    def begin_row(self, top: int, classes: int, painted: int) -> None:
        """Drop the rows that are spent once the result has `painted` rows, and make room for a row of windows."""
        keep = min([top, *self.blend.upper[painted : painted + 1].tolist()])
        kept = self.sums.view(classes, -1, self.width)[:, keep - self.first_row :].clone()
        del self.sums  # Before the next is made: on a large tile, each takes hundreds of megabytes.
        self.sums = F.pad(kept, (0, 0, 0, min(self.height, top + self.crop) - keep - kept.shape[1]))
        self.first_row = keep

    def add(self, top: int, left: int, scores: Tensor) -> None:
        place = self.sums[:, top - self.first_row :, left : left + self.crop]
        place += scores[:, : place.shape[1], : place.shape[2]]
        if left == self.lefts[-1]:
            self.finished_rows = next((later for later in self.tops if later > top), self.height)

    def band(self, rows: slice, width: int) -> Tensor:
        """(K, rows, width) mean scores at the result's size."""
        sources = self.blend.sources(rows)
        sums = self.sums[:, sources.start - self.first_row : sources.stop - self.first_row]
        return self.blend.resize(sums / (self.row_cover[sources, None] * self.column_cover), rows, width)


class Mosaic(Canvas):
    """Each look is cut into windows, whose scores are averaged where they overlap."""

    def __init__(
        self, scales: Sequence[Tensor], flip: bool, size: Size, decide: Decide, crop: int, stride: int
    ) -> None:
        super().__init__(scales, flip, size, decide)
        self.crop, self._painted = crop, 0
        self._strips = [_Strip(look.pixels, crop, stride, size) for look in self.looks]

    def windows(self) -> Iterator[tuple[Window, Tensor]]:
        """All looks move down the image together."""
        rows = [(top / strip.height, number, top) for number, strip in enumerate(self._strips) for top in strip.tops]
        for _, number, top in sorted(rows):
            row = self.looks[number].pixels[:, top : top + self.crop]
            for left in self._strips[number].lefts:
                yield Window(number, top, left), row[:, :, left : left + self.crop]

    def add(self, window: Window, scores: Tensor) -> bool:
        strip, width = self._strips[window.look], self.size[0]
        if window.left == 0:
            strip.begin_row(window.top, len(scores), self._painted)
        strip.add(window.top, window.left, scores)
        if window.left == strip.lefts[-1]:
            ready = min(int(own.blend.lower.searchsorted(own.finished_rows)) for own in self._strips)
            for rows in bands(self._painted, ready, width, scores):
                self._paint(rows, [own.band(rows, width) for own in self._strips])
            self._painted = ready
        return all(own.finished_rows == own.height for own in self._strips)
