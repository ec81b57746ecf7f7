"""From scores to labels of any size, a band of rows at a time, so that the work stays in the processor's cache."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gkd_offline.encoders.encoder import resize_map

Size = tuple[int, int]
"""Width and height, as Pillow has them."""
Decide = Callable[[Tensor], NDArray[Any]]
"""What becomes of a band's (K, rows, W) scores: an array that ends in (rows, W)."""
_BAND_VALUES = {"cpu": 1 << 18}
_ACCELERATOR_BAND_VALUES = 1 << 25


class Blend(NamedTuple):
    """For each row of a bilinear resize: the two rows that it blends, and the lower one's share."""

    upper: NDArray[np.int64]
    lower: NDArray[np.int64]
    share: NDArray[np.float32]

    @classmethod
    def between(cls, source: int, target: int) -> "Blend":
        spots = ((np.arange(target) + 0.5) * (source / target) - 0.5).clip(0, source - 1)
        return cls(np.floor(spots).astype(np.int64), np.ceil(spots).astype(np.int64), (spots % 1).astype(np.float32))

    def sources(self, rows: slice) -> slice:
        return slice(int(self.upper[rows.start]), int(self.lower[rows.stop - 1]) + 1)

    def resize(self, scores: Tensor, rows: slice, width: int) -> Tensor:
        """The (K, rows, width) band, from the scores of its `sources`."""
        wide = resize_map(scores[None], (scores.shape[1], width))[0]
        if wide.shape[1] == rows.stop - rows.start and not self.share[rows].any():
            return wide
        upper, lower, share = (torch.from_numpy(part[rows]).to(wide.device) for part in self)
        first = self.sources(rows).start
        return wide.index_select(1, upper - first).lerp_(wide.index_select(1, lower - first), share[:, None])


def bands(start: int, stop: int, width: int, scores: Tensor) -> Iterator[slice]:
    step = max(4, _BAND_VALUES.get(scores.device.type, _ACCELERATOR_BAND_VALUES) // (width * len(scores)))
    return (slice(top, min(stop, top + step)) for top in range(start, stop, step))


def best_class(scores: Tensor) -> NDArray[np.uint8]:
    """`argmax(0)`. On a CPU, passes over whole planes are several times faster than numpy's or torch's own."""
    if not scores.is_cpu:
        return scores.argmax(0).byte().cpu().numpy()
    planes = scores.numpy()
    countdown = np.arange(len(planes), 0, -1, dtype=np.uint8)[:, None, None]
    return len(planes) - ((planes == planes.max(0)).view(np.uint8) * countdown).max(0)


def resized_bands(scores: Tensor, size: Size) -> Iterator[tuple[slice, Tensor]]:
    """(K, h, w) scores at another size, as each band's rows and scores."""
    width, height = size
    blend, scores = Blend.between(scores.shape[1], height), scores.detach().float().contiguous()
    for rows in bands(0, height, width, scores):
        yield rows, blend.resize(scores[:, blend.sources(rows)], rows, width)


def labels_at(scores: Tensor, size: Size) -> NDArray[np.uint8]:
    """The (height, width) classes that win once (K, h, w) scores are resized bilinearly to (width, height)."""
    return np.concatenate([best_class(band) for _, band in resized_bands(scores, size)])
