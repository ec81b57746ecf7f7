"""What can be wrong with a pair, and the cheap checks that come before training or testing."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gkd_offline.data.datasets import Dataset
from gkd_offline.data.images import read_image, read_size
from gkd_offline.data.labels import LabelMap
from gkd_offline.data.listing import Pair, Pairing
from gkd_offline.errors import GkdError, some

log = logging.getLogger(__name__)
SAMPLED_MASKS = 32


def size_problem(pair: Pair) -> str | None:
    (image, turned), (mask, _) = read_size(pair.image), read_size(pair.mask)
    if image == mask:
        return None
    why = ", once its EXIF turn is applied; the mask was drawn unturned" if turned and image == mask[::-1] else ""
    return f"{pair.mask} is {mask[0]}x{mask[1]} but {pair.image.name} is {image[0]}x{image[1]}{why}"


def read_pair(pair: Pair, labels: LabelMap) -> tuple[Image.Image, NDArray[np.uint8]]:
    image, mask = read_image(pair.image), labels.read(pair.mask)
    if image.size != mask.shape[::-1]:
        raise GkdError(f"{pair.mask} and {pair.image} differ in size.")
    return image, mask


def usable(data: Dataset, skip_bad_pairs: bool) -> Dataset:
    """Check every pair's headers and a sample of the masks' values. Returns the pairs that can be used."""
    with ThreadPoolExecutor(8) as pool:
        mismatches = list(pool.map(size_problem, data.pairs))
    pairs = [pair for pair, problem in zip(data.pairs, mismatches, strict=True) if problem is None]
    problems = [*data.pairing.unpaired, *filter(None, mismatches)]
    if problems:
        summary = f"{data.name}: {len(problems)} of {len(problems) + len(pairs)} images have no usable mask"
        expected = data.ref.layout and data.ref.layout.flawed and not data.pairing.unpaired
        if not pairs or not (skip_bad_pairs or expected):
            raise GkdError(f"{summary}: {some(problems, 3)}. `gkd check` lists all; --skip-bad-pairs leaves them out.")
        log.warning("%s and are left out: %s.", summary, some(problems, 3))
    for pair in pairs[:: max(1, len(pairs) // SAMPLED_MASKS)]:
        data.labels.read(pair.mask)
    return with_pairs(data, pairs)


def with_pairs(data: Dataset, pairs: list[Pair]) -> Dataset:
    return replace(data, pairing=Pairing(pairs))
