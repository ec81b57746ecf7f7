"""Large images, such as aerial tiles and slides, as windows at their own resolution."""

import logging
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gkd_offline.data.discovery import sample
from gkd_offline.data.images import UnreadableImage, read_size
from gkd_offline.data.references import DataRef
from gkd_offline.data.unlabelled import Box, Found, ImageFile

log = logging.getLogger(__name__)
LARGE_SIDE = 2048
LARGE_PHOTO_SIDE = 4097
"""Cameras' photographs are taken to be looked at whole, and reach 4096 pixels on the short side."""
_PHOTOS = (".jpg", ".jpeg", ".jfif", ".webp", ".avif")


def boxes(size: tuple[int, int], side: int) -> list[Box]:
    """The fewest evenly spread windows that cover an image, row by row. None if it is under two windows long."""
    if max(size) < 2 * side:
        return []
    spans = []
    for length in size:
        count, span = math.ceil(length / side), min(side, length)
        starts = [(length - span) * index // max(1, count - 1) for index in range(count)]
        spans.append([(start, start + span) for start in starts])
    return [(left, top, right, bottom) for top, bottom in spans[1] for left, right in spans[0]]


def _size(path: str) -> tuple[int, int]:
    try:
        return read_size(Path(path))[0]
    except UnreadableImage:  # Reported where the image is used.
        return 0, 0


def holds_tiles(ref: DataRef, paths: list[str]) -> bool:
    """As the description says, or else whether most of the images are large."""
    if ref.layout:
        return ref.layout.tiles
    chosen = sample(paths, 33)
    sides = (LARGE_PHOTO_SIDE if path.lower().endswith(_PHOTOS) else LARGE_SIDE for path in chosen)
    return 2 * sum(min(_size(path)) >= side for path, side in zip(chosen, sides, strict=True)) > len(chosen)


def as_windows(found: Found, size: int, window: int | None) -> list[ImageFile]:
    """Cut large images into windows of `window` pixels. None cuts tiles to a view's `size`, and 0 cuts nothing."""
    result: list[ImageFile] = []
    for ref, files in found.by_source:
        paths = [file.path for file in files]
        if window == 0 or (window is None and not holds_tiles(ref, paths)):
            result += files
            continue
        with ThreadPoolExecutor(8) as pool:
            cuts = [boxes(own, window or size) for own in pool.map(_size, paths)]
        for file, own in zip(files, cuts, strict=True):
            result += [file._replace(window=box) for box in own] or [file]
        if large := sum(map(bool, cuts)):
            message = "%s: %d large images make %d windows of %d px. --window 0 keeps them whole."
            log.info(message, ref.root, large, sum(map(len, cuts)), window or size)
    return result
