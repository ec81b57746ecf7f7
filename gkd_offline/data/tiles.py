"""Labelled images that are many crops large: how many samples each is worth, and crops that decode nothing."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gkd_offline.data.checks import read_pair
from gkd_offline.data.datasets import Dataset
from gkd_offline.data.images import read_image, read_size
from gkd_offline.data.labels import LabelMap
from gkd_offline.data.listing import Pair
from gkd_offline.data.spool import Spool
from gkd_offline.data.windows import boxes, holds_tiles
from gkd_offline.errors import GkdError


@dataclass(frozen=True)
class MappedImage:
    """(H, W, 3) pixels on the disk, with as much of a PIL image as cropping needs."""

    pixels: NDArray[Any]

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def width(self) -> int:
        return self.pixels.shape[1]

    @property
    def height(self) -> int:
        return self.pixels.shape[0]

    def resize(self, size: tuple[int, int], resample: int, box: tuple[float, float, float, float]) -> Image.Image:
        margin = math.ceil(max((box[2] - box[0]) / size[0], (box[3] - box[1]) / size[1])) + 1  # The filter's reach.
        left, top = max(0, int(box[0]) - margin), max(0, int(box[1]) - margin)
        part = self.pixels[top : math.ceil(box[3]) + margin, left : math.ceil(box[2]) + margin]
        return Image.fromarray(part).resize(size, resample, (box[0] - left, box[1] - top, box[2] - left, box[3] - top))


class Sample(NamedTuple):
    pair: Pair
    labels: LabelMap
    spool: Spool | None = None

    def read(self) -> tuple[Image.Image | MappedImage, NDArray[np.uint8]]:
        pair, labels, spool = self
        if spool is None:
            return read_pair(pair, labels)
        pixels = spool.array([pair.image, pair.reading], lambda: np.asarray(read_image(pair.image, None, pair.reading)))
        mask = spool.array([pair.mask, labels], lambda: labels.read(pair.mask))
        if pixels.shape[:2] != mask.shape:
            raise GkdError(f"{pair.mask} and {pair.image} differ in size.")
        return MappedImage(pixels), mask


def training_samples(datasets: Sequence[Dataset], crop: int, short_side: int | None) -> list[Sample]:
    """One for each image. A tile that is seen at its own resolution counts once for each window that covers it."""
    samples: list[Sample] = []
    spool = None
    for data in datasets:
        if short_side or not holds_tiles(data.ref, [str(pair.image) for pair in data.pairs]):
            samples += [Sample(pair, data.labels) for pair in data.pairs]
            continue
        with ThreadPoolExecutor(8) as pool:
            counts = list(pool.map(lambda pair: len(boxes(read_size(pair.image)[0], crop)), data.pairs))
        spool = spool or (Spool() if any(counts) else None)
        for pair, count in zip(data.pairs, counts, strict=True):
            samples += [Sample(pair, data.labels, spool)] * count or [Sample(pair, data.labels)]
    return samples
