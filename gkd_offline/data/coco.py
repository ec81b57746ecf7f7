"""COCO JSON annotations as masks."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as rle

from gkd_offline.data.discovery import normalised
from gkd_offline.data.images import MAX_PIXELS, UnreadableImage
from gkd_offline.errors import GkdError

BACKGROUND = "background"
UNCOVERED = 65535
"""The value of a pixel that no annotation covers."""


@dataclass(frozen=True)
class Drawing:
    """One image's annotations. As a path, it is the file that holds them."""

    file: Path
    name: str
    size: tuple[int, int]
    shapes: list[tuple[int, Any]] = field(compare=False)

    def __fspath__(self) -> str:
        return str(self.file)

    def __str__(self) -> str:
        return f"{self.name} in {self.file}"

    def values(self) -> NDArray[np.uint16]:
        """(H, W) category ids. Where objects overlap, the smaller lies on top."""
        values = np.full(self.size[::-1], UNCOVERED, np.uint16)
        try:
            encoded = [(category, self._encoded(shape)) for category, shape in self.shapes]
            for category, shape in sorted(encoded, key=lambda entry: -int(rle.area(entry[1]))):
                values[rle.decode(shape).astype(bool)] = category
        except (ValueError, TypeError, LookupError, OverflowError) as error:
            raise UnreadableImage(f"An annotation of {self} cannot be drawn: {error}.") from None
        return values

    def _encoded(self, shape: Any) -> Any:
        width, height = self.size
        if isinstance(shape, list):
            # pycocotools would take a line of two points for a box. It has no area.
            polygons = [[float(number) for number in polygon] for polygon in shape if len(polygon) >= 6]
            if not all(abs(number) <= 16 * max(self.size) for polygon in polygons for number in polygon):
                raise ValueError("a corner lies far outside the image")
            if polygons:
                return rle.merge(rle.frPyObjects(polygons, height, width))
            shape = {"size": [height, width], "counts": [height * width]}
        if list(shape["size"]) != [height, width]:
            raise ValueError(f"its size is {shape['size']}, and the image's is {[height, width]}")
        return rle.frPyObjects(shape, height, width) if isinstance(shape["counts"], list) else shape


class Annotations(NamedTuple):
    drawings: list[Drawing]
    legend: dict[int, str]
    """The name of each value."""


def read_coco(path: Path) -> Annotations:
    try:
        document = json.loads(path.read_bytes())
        categories = sorted((int(entry["id"]), normalised(entry["name"]).strip()) for entry in document["categories"])
        legend, shapes = dict(categories), defaultdict(list)
        if len(legend) < len(categories) or not all(0 <= number < UNCOVERED for number in legend):
            raise ValueError(f"each category needs an id of its own, from 0 to {UNCOVERED - 1}")
        for entry in document["annotations"]:
            if not entry.get("segmentation"):
                raise ValueError(f"annotation {entry.get('id')} has no segmentation. Boxes alone are no masks")
            shapes[entry["image_id"]].append((int(entry["category_id"]), entry["segmentation"]))
        drawings = [_drawing(path, image, shapes.pop(image["id"], [])) for image in document["images"]]
        if shapes:
            raise ValueError(f"annotations name the image {next(iter(shapes))!r}, which it does not list")
    except KeyError as error:
        raise GkdError(f"{path} is not COCO JSON: an entry lacks {error}.") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise GkdError(f"{path} cannot be read as COCO JSON: {error}.") from None
    return Annotations(drawings, {UNCOVERED: BACKGROUND, **legend})


def _drawing(path: Path, image: dict[str, Any], shapes: list[tuple[int, Any]]) -> Drawing:
    width, height = int(image["width"]), int(image["height"])
    if min(width, height) < 1 or width * height > MAX_PIXELS:
        raise ValueError(f"{image['file_name']} is {width}x{height}. The limit is {MAX_PIXELS // 10**6} megapixels")
    return Drawing(path, image["file_name"].replace("\\", "/"), (width, height), shapes)
