"""The one image reader."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from gkd_offline.data.levels import to_8_bits
from gkd_offline.data.tiff import Tiff, is_tiff, open_tiff
from gkd_offline.errors import GkdError

MAX_PIXELS = 150_000_000
MEAN_COLOUR = (124, 116, 104)
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000")
_DEEP_MODES = ("I", "F")
_PNG_DEPTH_OFFSET = 24

Pixels = NDArray[np.uint8]
"""(H, W, 3) RGB."""


class Reading(NamedTuple):
    """How a file's values become RGB."""

    bands: tuple[int, ...] | None = None
    """The bands that are red, green and blue. Default: the first three."""
    high_byte: bool = False
    """Take the high byte of 16 bits, and a TIFF's first page. Caches begun by 0.1.0 hold such views."""


PLAIN = Reading()


class UnreadableImage(GkdError):
    pass


@contextmanager
def opened(path: Path, data: bytes | None = None, pillow: bool = False) -> Iterator[Image.Image | Tiff]:
    """A file's header. Whatever fails inside the block is an error that names the file."""
    try:
        stream = path if data is None else io.BytesIO(data)
        with open_tiff(path, data) if is_tiff(path) and not pillow else Image.open(stream, formats=_FORMATS) as image:
            if image.size[0] * image.size[1] > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        limit = f"{MAX_PIXELS // 10**6} megapixels"
        raise UnreadableImage(f"{path} is over the limit of {limit}. Cut it into tiles.") from None
    except Image.UnidentifiedImageError:
        raise UnreadableImage(f"{path} is empty, or is not an image in a supported format.") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, LookupError, struct.error) as error:
        raise UnreadableImage(f"{path} cannot be read: {error}.") from None


def _is_deep_png(image: Image.Image, path: Path) -> bool:
    """Pillow keeps only the high byte of a colour PNG's 16-bit channels."""
    if image.format != "PNG" or image.mode not in ("RGB", "RGBA"):
        return False
    with path.open("rb") as file:
        return file.read(_PNG_DEPTH_OFFSET + 1)[-1] == 16


def stored_values(image: Image.Image | Tiff, path: Path) -> NDArray[Any]:
    """(H, W, bands), upright and at their full depth."""
    if isinstance(image, Tiff):
        return image.values()
    if not _is_deep_png(image, path):
        return _as_array(image)
    bands = [Image.fromarray(band) for band in np.moveaxis(imagecodecs.png_decode(path.read_bytes()), 2, 0)]
    for band in bands:
        band.getexif().update(image.getexif())
    return np.dstack([np.asarray(_upright(band)) for band in bands])


def _as_array(image: Image.Image) -> NDArray[Any]:
    is_widened = (image.mode, image.format) == ("I", "PPM")  # Pillow gives its 16 bits 32.
    return np.atleast_3d(np.asarray(_upright(image), np.uint16 if is_widened else None))


def _upright(image: Image.Image) -> Image.Image:
    return ImageOps.exif_transpose(image) if image.getexif().get(ExifTags.Base.Orientation, 1) != 1 else image


def _is_ordinary(image: Image.Image | Tiff, path: Path) -> bool:
    if isinstance(image, Tiff):
        return image.is_ordinary
    return not (image.mode.startswith(_DEEP_MODES) or _is_deep_png(image, path))


def _from_values(values: NDArray[Any], bands: tuple[int, ...] | None = None) -> Image.Image:
    if bands and max(bands) >= values.shape[2]:
        raise ValueError(f"it has {values.shape[2]} band(s), and band {max(bands)} is asked for, counting from 0")
    pixels = to_8_bits(values[..., list(bands)] if bands else values[..., :3])
    if pixels.shape[2] == 2:
        pixels = np.pad(pixels, ((0, 0), (0, 0), (0, 1)))
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).convert("RGB")


def to_rgb(image: Image.Image) -> Image.Image:
    """Upright, with 8 bits a channel. Alpha is dropped."""
    if image.mode.startswith(_DEEP_MODES):
        return _from_values(_as_array(image))
    image = _upright(image)
    if image.mode == "P":
        image = image.convert("RGBA")
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")


def read_image(path: Path, data: bytes | None = None, reading: Reading = PLAIN) -> Image.Image:
    """The picture in a file. Pass `data` if its bytes are already at hand."""
    with opened(path, data, pillow=reading.high_byte) as image:
        if reading.high_byte:
            assert isinstance(image, Image.Image)
            if image.mode.startswith("I") and (values := _as_array(image)).itemsize == 2:
                return _from_values((values >> 8).astype(np.uint8))
            return to_rgb(image)
        if reading.bands or not _is_ordinary(image, path):
            values = stored_values(image, path)
            is_grey = values.shape[2] == 2 and (not isinstance(image, Tiff) or image.has_alpha)
            return _from_values(values[..., :1] if is_grey else values, reading.bands)
        if isinstance(image, Image.Image):
            return to_rgb(image)
    with opened(path, data, pillow=True) as image:  # Pillow knows a TIFF's colour spaces.
        assert isinstance(image, Image.Image)
        return to_rgb(image)


def is_deep(path: Path) -> bool:
    """Whether a file holds more than a picture of 8 bits a channel, from its header alone."""
    try:
        with opened(path) as image:
            return not _is_ordinary(image, path)
    except UnreadableImage:  # Reported where the image is used.
        return False


def read_size(path: Path) -> tuple[tuple[int, int], bool]:
    """The upright (width, height) from the header alone, and whether EXIF swapped the two."""
    with opened(path) as image:
        if isinstance(image, Tiff):
            return image.size, image.turned
        # A PNG's getexif() decodes every pixel unless the tag came before them.
        exif = image.getexif() if image.format != "PNG" or "exif" in image.info else {}
        turned = exif.get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        return (image.size[::-1] if turned else image.size), turned


def resize_labels(labels: NDArray[np.uint8], size: tuple[int, int]) -> NDArray[np.uint8]:
    return np.asarray(Image.fromarray(labels).resize(size, Image.Resampling.NEAREST))
