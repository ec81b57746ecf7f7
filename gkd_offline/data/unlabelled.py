"""From an --images argument to image files."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from gkd_offline.data.datasets import DataRef
from gkd_offline.data.discovery import find_pictures
from gkd_offline.data.folders import VOC_LISTS
from gkd_offline.data.isprs import TILE, list_tiles
from gkd_offline.errors import GkdError


class ImageFile(NamedTuple):
    path: str
    """Absolute. Text, because a million Path objects are slow and large."""
    name: str
    """Relative to the folder that was given."""


def find_images(sources: Sequence[str], training: bool = True) -> list[ImageFile]:
    """The pictures in files, folders and datasets, each once. For training, never val or test images."""
    found: dict[str, ImageFile] = {}
    for source in sources:
        ref = DataRef.parse(source)
        root = os.path.abspath(ref.root)
        if ref.root.is_file():
            root, names = os.path.dirname(root), [ref.root.name]
        else:
            names = _picture_names(ref, training)
        if not names:
            raise GkdError(f"{source} holds no images.")
        for name in names:
            path = os.path.join(root, name)
            found.setdefault(path, ImageFile(path, name))
    return list(found.values())


def _picture_names(ref: DataRef, training: bool) -> list[str]:
    if ref.layout or ref.split or (training and (ref.root / VOC_LISTS / "train.txt").is_file()):
        listings = ref.listings("train" if training else "val")
    else:
        names = find_pictures(ref.root, training)
        if not (training and names and all(TILE.search(name) for name in names)):
            return names
        if len({os.path.dirname(name) for name in names}) == 1 and not os.path.dirname(names[0]):
            return names  # A folder of tiles that the user picked.
        listings = [list_tiles(ref.root, "train")]
    return [path.relative_to(ref.root).as_posix() for listing in listings for _, path in listing.images]
