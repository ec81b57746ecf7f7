"""The one image reader and the one mask reader."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from gkd_offline.errors import GkdError

MAX_PIXELS = 150_000_000
MEAN_COLOUR = (124, 116, 104)
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM")
_PNG_DEPTH_OFFSET = 24

Pixels = NDArray[np.uint8]
"""(H, W, 3) RGB."""

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS decides.


class UnreadableImage(GkdError):
    pass


@contextmanager
def _opened(path: Path, data: bytes | None = None) -> Iterator[Image.Image]:
    try:
        with Image.open(path if data is None else io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        limit = f"{MAX_PIXELS // 10**6} megapixels"
        raise UnreadableImage(f"{path} is over the limit of {limit}. Cut it into tiles.") from None
    except Image.UnidentifiedImageError:
        raise UnreadableImage(f"{path} is empty, or is not an image in a supported format.") from None
    except (OSError, ValueError, SyntaxError, EOFError, imagecodecs.PngError) as error:
        raise UnreadableImage(f"{path} cannot be read: {error}.") from None


def to_rgb(image: Image.Image) -> Image.Image:
    """Upright, with 8 bits a channel. Alpha is dropped."""
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise GkdError("32-bit pixels have no fixed range. Save the image with 8 or 16 bits")
    elif image.mode == "P":
        image = image.convert("RGBA")
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")


def read_image(path: Path, data: bytes | None = None) -> Image.Image:
    """The picture in a file. Pass `data` if its bytes are already at hand."""
    with _opened(path, data) as image:
        try:
            return to_rgb(image)
        except GkdError as error:
            raise ValueError(str(error)) from None


def read_size(path: Path) -> tuple[tuple[int, int], bool]:
    """The upright (width, height) from the header alone, and whether EXIF swapped the two."""
    with _opened(path) as image:
        # A PNG's getexif() decodes every pixel unless the tag came before them.
        exif = image.getexif() if image.format != "PNG" or "exif" in image.info else {}
        turned = exif.get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        swap = turned and image.format != "TIFF"  # Pillow turns a TIFF's size by itself.
        return (image.size[::-1] if swap else image.size), turned


def read_mask(path: Path) -> NDArray[np.integer]:
    """A mask's stored values: (H, W) indices, or (H, W, 3) channels at their full depth."""
    with _opened(path) as image:
        if image.mode in ("RGB", "RGBA"):  # Pillow would keep only the high byte of 16-bit channels.
            if image.format == "PNG" and (data := path.read_bytes())[_PNG_DEPTH_OFFSET] == 16:
                return np.atleast_3d(imagecodecs.png_decode(data))[..., :3].squeeze()
            if image.format == "TIFF" and image.getexif().get(ExifTags.Base.BitsPerSample, (8,))[0] == 16:
                return imagecodecs.tiff_decode(path.read_bytes())[..., :3]
        upright = ImageOps.exif_transpose(image)
        values = np.asarray(upright.getchannel(0) if upright.mode in ("LA", "PA") else upright)
        if values.dtype.kind == "f":
            raise ValueError("a mask must hold whole numbers")
    return values[..., :3] if values.ndim == 3 else values.astype(np.uint8) if values.dtype == bool else values


def resize_labels(labels: NDArray[np.uint8], size: tuple[int, int]) -> NDArray[np.uint8]:
    return np.asarray(Image.fromarray(labels).resize(size, Image.Resampling.NEAREST))
