"""The augmented views that the teacher sees. A view depends on the seed, the image's bytes and its number."""

import functools
import io
import math
import os
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gkd_offline.data.images import MEAN_COLOUR, Pixels, UnreadableImage, read_image
from gkd_offline.data.spool import Spool
from gkd_offline.data.unlabelled import Box, ImageFile
from gkd_offline.digests import digest
from gkd_offline.settings.cache import ViewSpec

JPEG_QUALITY = 95
_SPREAD = 57
_GLOBAL_GENERATORS = threading.Lock()


@dataclass(frozen=True)
class Source:
    image: Image.Image
    digest: str
    """Of the file's bytes."""
    window: Box | None = None

    def generator(self, seed: int, view: int, purpose: int) -> np.random.Generator:
        return np.random.default_rng([seed, int(self.digest, 16), view, purpose, *(self.window or ())])


def read_source(file: ImageFile, spool: Spool | None = None) -> Source:
    """An image or one of its windows. Windows that are read out of order need a `spool`."""
    try:
        if file.window is None:
            return _decode(file)
        status, (left, top, right, bottom) = os.stat(file.path), file.window
        key = file._replace(window=None), status.st_size, status.st_mtime_ns
        if spool is None:
            tile = _last_tile(*key)
            return Source(tile.image.crop(file.window), tile.digest, file.window)
        pixels = spool.array(key, lambda: np.asarray(_last_tile(*key).image))
        own_digest = spool.array([key, "digest"], lambda: np.array(_last_tile(*key).digest)).item()
        return Source(Image.fromarray(pixels[top:bottom, left:right]), own_digest, file.window)
    except OSError as error:
        raise UnreadableImage(f"{file.path} cannot be read: {error.strerror}.") from None


def _decode(file: ImageFile) -> Source:
    data = Path(file.path).read_bytes()
    return Source(read_image(Path(file.path), data, file.reading), digest(data))


@functools.lru_cache(1)
def _last_tile(file: ImageFile, size: int, modified: int) -> Source:
    """A build asks for a tile's windows one after another."""
    return _decode(file)


def make_view(source: Source, view: int, spec: ViewSpec) -> bytes:
    """The encoded pixels of one view."""
    rng = source.generator(spec.seed, view, 0)
    box = None if spec.augment == "none" else _crop_box(source.image.size, rng)
    image = source.image.resize((spec.size, spec.size), Image.Resampling.BICUBIC, box, reducing_gap=3)
    if spec.augment != "none" and rng.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if spec.augment == "paper":
        with _global_seed(int(rng.integers(2**32))):
            image = _rand_augment(spec.size)(image)
        if rng.random() < 0.25:
            _erase(image, rng)
    encoded = io.BytesIO()
    image.info.clear()  # The source's comments and profiles do not belong in a cache.
    image.save(encoded, spec.pixels, **({"quality": JPEG_QUALITY} if spec.pixels == "jpeg" else {"compress_level": 3}))
    return encoded.getvalue()


def stored_masks(source: Source, view: int, count: int, spec: ViewSpec) -> NDArray[np.bool_]:
    """(count, N) masks that belong to a view."""
    rng = source.generator(spec.seed, view, 1)
    masks = [random_mask(rng, spec.patches, spec.mask_ratio) for _ in range(count)]
    return np.array(masks, bool).reshape(count, spec.patches)


def random_mask(rng: np.random.Generator, patches: int, ratio: float) -> NDArray[np.bool_]:
    return rng.permutation(patches) < round(patches * ratio)


def _crop_box(size: tuple[int, int], rng: np.random.Generator) -> tuple[float, float, float, float]:
    """8% to 100% of the area, with an aspect ratio from 3/4 to 4/3."""
    for _ in range(10):
        area, aspect = size[0] * size[1] * rng.uniform(0.08, 1), (4 / 3) ** rng.uniform(-1, 1)
        width, height = math.sqrt(area * aspect), math.sqrt(area / aspect)
        if width <= size[0] and height <= size[1]:
            break
    else:
        width, height = min(size[0], size[1] * 4 / 3), min(size[1], size[0] * 4 / 3)
    left, top = rng.uniform(0, size[0] - width), rng.uniform(0, size[1] - height)
    return left, top, min(size[0], left + width), min(size[1], top + height)


def _erase(image: Image.Image, rng: np.random.Generator) -> None:
    """Fill a rectangle of 2% to 33% of the area with noise."""
    area, aspect = image.width**2 * rng.uniform(0.02, 1 / 3), 0.3 ** rng.uniform(-1, 1)
    width, height = (min(image.width, max(1, round(math.sqrt(area * a)))) for a in (aspect, 1 / aspect))
    noise: Pixels = (
        (rng.standard_normal((height, width, 3), np.float32) * _SPREAD + MEAN_COLOUR).clip(0, 255).astype(np.uint8)
    )
    corner = int(rng.integers(image.width - width + 1)), int(rng.integers(image.width - height + 1))
    image.paste(Image.fromarray(noise), corner)


@functools.cache
def _rand_augment(size: int) -> Any:
    from timm.data.auto_augment import rand_augment_transform

    options = {"translate_const": int(size * 0.45), "img_mean": MEAN_COLOUR, "interpolation": Image.Resampling.BICUBIC}
    return rand_augment_transform("rand-m9-mstd0.5-inc1", options)


@contextmanager
def _global_seed(seed: int) -> Iterator[None]:
    """timm draws from Python's and NumPy's global generators, which loader threads share."""
    with _GLOBAL_GENERATORS:
        python_state, numpy_state = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
