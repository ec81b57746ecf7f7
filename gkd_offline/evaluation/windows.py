"""Sliding windows. Scores are merged in strips, so memory follows an image's width and not its area."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

_BAND_VALUES = 1 << 22


def window_starts(length: int, crop: int, stride: int) -> list[int]:
    last = max(0, length - crop)
    return [*range(0, last, stride), last]


class Window(NamedTuple):
    layer: int
    top: int
    left: int


@dataclass
class _Layer:
    """One scale of an image, perhaps mirrored, with the summed scores of the rows that are still needed."""

    pixels: Tensor
    mirrored: bool
    tops: list[int]
    lefts: list[int]
    row_cover: Tensor
    column_cover: Tensor
    strip: Tensor
    height: int
    """The rows that the strip would have in all."""
    first_row: int = 0
    finished_rows: int = 0


class Mosaic:
    """Collects the scores of an image's windows, in the order of `windows()`, into its labels."""

    def __init__(
        self, scales: list[Tensor], flip: bool, size: tuple[int, int], classes: int, crop: int | None, stride: int
    ) -> None:
        """`scales` are (3, h, w) pixels on the device. `size` is the (width, height) of the labels.

        With no `crop`, each scale is one window.
        """
        self.whole, self.classes = crop is None, classes
        self.crop = crop or max(max(pixels.shape) for pixels in scales)
        self.labels: NDArray[np.uint8] = np.empty(size[::-1], np.uint8)
        self._done_rows = 0
        self._layers = [
            self._layer(pixels, mirrored, stride) for pixels in scales for mirrored in (False, True)[: 1 + flip]
        ]

    def _layer(self, pixels: Tensor, mirrored: bool, stride: int) -> _Layer:
        tops, lefts = (window_starts(length, self.crop, stride) for length in pixels.shape[1:])
        covers = [torch.zeros(length) for length in pixels.shape[1:]]
        for cover, starts in zip(covers, (tops, lefts), strict=True):
            for start in starts:
                cover[start : start + self.crop] += 1
        rows, columns = (cover.to(pixels.device, non_blocking=True) for cover in covers)
        strip = rows.new_zeros(0, pixels.shape[2], self.classes)
        return _Layer(
            pixels.flip(2) if mirrored else pixels, mirrored, tops, lefts, rows, columns, strip, pixels.shape[1]
        )

    def windows(self) -> Iterator[tuple[Window, Tensor]]:
        """Every window with its pixels. All scales move down the image together."""
        rows = [(top / layer.pixels.shape[1], n, top) for n, layer in enumerate(self._layers) for top in layer.tops]
        for _, number, top in sorted(rows):
            layer = self._layers[number]
            for left in layer.lefts:
                yield (Window(number, top, left), layer.pixels[:, top : top + self.crop, left : left + self.crop])

    def add(self, window: Window, scores: Tensor) -> bool:
        """Add a window's (K, crop, crop) scores. Returns whether the labels are now complete."""
        layer = self._layers[window.layer]
        if self.whole:  # Its scores are resized once, from the head's resolution to the labels'.
            layer.strip = scores.permute(1, 2, 0)
            layer.height = layer.finished_rows = len(layer.strip)
            self._emit()
            return self._done_rows == len(self.labels)
        _, height, width = layer.pixels.shape
        low, right = min(height, window.top + self.crop), min(width, window.left + self.crop)
        if window.left == 0:  # A new row of windows: drop the rows that are spent, and make room.
            keep = min(window.top, int(self._source_rows(layer)[0][self._done_rows]))
            kept, layer.strip = layer.strip[keep - layer.first_row :].clone(), layer.strip.new_empty(0)
            layer.strip, layer.first_row = F.pad(kept, (0, 0, 0, 0, 0, low - keep - len(kept))), keep
        inside = scores.permute(1, 2, 0)[: low - window.top, : right - window.left]
        layer.strip[window.top - layer.first_row :, window.left : right] += inside
        if window.left == layer.lefts[-1]:
            layer.finished_rows = next((top for top in layer.tops if top > window.top), height)
            self._emit()
        return self._done_rows == len(self.labels) and all(a.finished_rows == a.pixels.shape[1] for a in self._layers)

    def _source_rows(self, layer: _Layer) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float64]]:
        """For each row of the labels and one more: the two rows to blend, and the lower one's share."""
        height = layer.height
        spots = ((np.arange(len(self.labels) + 1) + 0.5) * (height / len(self.labels)) - 0.5).clip(0, height - 1)
        return np.floor(spots).astype(np.int64), np.ceil(spots).astype(np.int64), spots % 1

    def _emit(self) -> None:
        height, width = self.labels.shape
        ready = min(height, *(int(self._source_rows(a)[1].searchsorted(a.finished_rows)) for a in self._layers))
        band = max(1, _BAND_VALUES // (width * self.classes))
        for start in range(self._done_rows, ready, band):
            rows = slice(start, min(ready, start + band))
            first, *others = (self._resized(layer, rows) for layer in self._layers)
            total = sum(others, first)
            self.labels[rows] = total.numpy().argmax(-1) if total.is_cpu else total.argmax(-1).byte().cpu().numpy()
        self._done_rows = max(self._done_rows, ready)

    def _resized(self, layer: _Layer, rows: slice) -> Tensor:
        """(rows, width, K) mean scores at the labels' size."""
        upper, lower, share = (values[rows] for values in self._source_rows(layer))
        first, last = int(upper[0]), int(lower[-1]) + 1
        scores = layer.strip[first - layer.first_row : last - layer.first_row]
        same_size = (layer.height, scores.shape[1]) == self.labels.shape
        if same_size and len(self._layers) == 1:
            return scores  # Dividing a pixel's scores by its cover cannot change which is largest.
        if not self.whole:
            scores = scores / (layer.row_cover[first:last, None] * layer.column_cover)[..., None]
        if not same_size:
            weight = torch.from_numpy(share).float().to(scores.device)[:, None, None]
            scores = scores[(upper - first).tolist()].lerp_(scores[(lower - first).tolist()], weight)
            size = (len(scores), self.labels.shape[1])
            scores = F.interpolate(scores.permute(2, 0, 1)[None], size, mode="bilinear")[0].permute(1, 2, 0)
        return scores.flip(1) if layer.mirrored else scores
