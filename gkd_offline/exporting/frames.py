"""What a `Predictor` does to frames of one size, as a module that an exporter can trace."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gkd_offline.encoders.encoder import resize_map
from gkd_offline.errors import GkdError
from gkd_offline.evaluation.bands import Size
from gkd_offline.evaluation.predictor import Predictor
from gkd_offline.evaluation.windows import window_cover, window_starts

MAX_WINDOWS = 256
_DIGIT = 2**11
"""Pillow's weights are whole numbers of 22 bits. As two digits of this base, their sums are exact in fp32."""


class RowResize(nn.Module):
    """Pillow's bilinear filter along the rows of (B, rows, values) bytes, rounded as Pillow rounds.

    ONNX's own antialiased Resize is missing from many runtimes. Gathers and products are in all of them.
    """

    places: Tensor
    weights: Tensor

    def __init__(self, source: int, target: int) -> None:
        super().__init__()
        reach = max(1.0, source / target)
        centres = (np.arange(target)[:, None] + 0.5) * (source / target) - 0.5
        places = np.floor(centres - reach).astype(np.int64) + 1 + np.arange(np.ceil(2 * reach), dtype=np.int64)
        weights = (1 - abs(places - centres) / reach).clip(0) * ((places >= 0) & (places < source))
        self.register_buffer("places", torch.from_numpy(places.clip(0, source - 1)))
        fixed = np.floor(weights / weights.sum(1, keepdims=True) * _DIGIT**2 + 0.5)
        self.register_buffer("weights", torch.from_numpy(np.stack(np.divmod(fixed, _DIGIT), 1)).float())

    def forward(self, rows: Tensor) -> Tensor:
        taps = rows.index_select(1, self.places.flatten()).unflatten(1, tuple(self.places.shape))
        high, low = (self.weights @ taps.float()).unbind(2)
        return ((high + (low / _DIGIT).floor()) / _DIGIT + 0.5).to(torch.uint8)


class FrameResize(nn.Module):
    """(B, 3, H, W) bytes to those that a `Predictor` would show its model."""

    def __init__(self, size: Size, seen: Size) -> None:
        super().__init__()
        self.across, self.down = (RowResize(a, b) if a != b else nn.Identity() for a, b in zip(size, seen, strict=True))

    def forward(self, pixels: Tensor) -> Tensor:
        columns = self.across(pixels.flatten(1, 2).mT).unflatten(2, (3, -1))
        rows = self.down(columns.flatten(1, 2).mT).unflatten(2, (-1, 3))
        return rows.permute(0, 3, 1, 2)


class Frames(nn.Module):
    """(B, 3, H, W) uint8 frames to (B, K, H, W) scores."""

    def __init__(self, predictor: Predictor, size: Size) -> None:
        super().__init__()
        self.model, self.size, self._on_pixels = predictor.model, size, predictor.on_pixels
        (self.seen,), self.whole = predictor.framing(size, predictor.protocol())
        self.resize = nn.Identity() if self.seen == size else FrameResize(size, self.seen)
        self.crop, self.stride = predictor.card.crop, predictor.stride
        self.lefts, self.tops = (window_starts(side, self.crop, self.stride) for side in self.seen)
        if not self.whole and (count := len(self.lefts) * len(self.tops)) > MAX_WINDOWS:
            raise GkdError(
                f"A frame of {size[0]}x{size[1]} takes {count} windows, over the limit of {MAX_WINDOWS} for one file. "
                "Give a smaller --size or --image-size."
            )
        self.column_cover, self.row_cover = (window_cover(side, self.crop, self.stride) for side in self.seen)

    def forward(self, pixels: Tensor) -> Tensor:
        pixels = self.resize(pixels).float()
        return resize_map(self._scores(pixels) if self.whole else self._in_windows(pixels), self.size[::-1])

    def _scores(self, pixels: Tensor) -> Tensor:
        return self._on_pixels(self.model.coarse_scores(pixels), pixels.shape[2:], self.whole)

    def _in_windows(self, pixels: Tensor) -> Tensor:
        (width, height), side = self.seen, self.model.card.padded
        across, down = min(width, self.crop), min(height, self.crop)
        cut = [pixels[..., top : top + down, left : left + across] for top in self.tops for left in self.lefts]
        scores = self._scores(self.model.encoder.pad(torch.stack(cut, 1).flatten(0, 1), side, side))
        grid = scores[..., :down, :across].unflatten(0, (-1, len(self.tops), len(self.lefts)))
        rows = _summed([F.pad(grid[:, :, n], (left, width - across - left)) for n, left in enumerate(self.lefts)])
        sums = _summed([F.pad(rows[:, n], (0, 0, top, height - down - top)) for n, top in enumerate(self.tops)])
        return sums / self.row_cover[:, None] / self.column_cover


def _summed(parts: list[Tensor]) -> Tensor:
    return sum(parts[1:], parts[0])


class Labelling(nn.Module):
    """(B, H, W) uint8 classes in place of another module's scores."""

    def __init__(self, scoring: Frames) -> None:
        super().__init__()
        self.scoring = scoring

    def forward(self, pixels: Tensor) -> Tensor:
        return self.scoring(pixels).argmax(1).to(torch.uint8)
