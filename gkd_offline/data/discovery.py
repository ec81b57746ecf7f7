"""Finding image files, and telling a dataset's pictures from its masks and its test splits."""

import logging
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from gkd_offline.errors import GkdError, some
from gkd_offline.files import read_json_lines

log = logging.getLogger(__name__)

EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm")
JOURNAL = ".predictions.jsonl"
MASK_SUFFIX = re.compile(r"[_.-](masks?|labels?|lab|l|m|gt|seg|segmentation|labelids|labeltrainids)$", re.I)
_PLAIN_MASK_SUFFIX = re.compile(r"[_.-](masks?|labels?|gt|seg|segmentation)$", re.I)
_PICTURES = {"image", "images", "img", "imgs", "jpegimages", "rgb", "leftimg"}
_MASKS = {
    "ann",
    "annotations",
    "gt",
    "gtcoarse",
    "gtfine",
    "gts",
    "instances",
    "label",
    "labels",
    "mask",
    "masks",
    "panoptic",
    "segmentationclass",
    "segmentationobject",
    "ss",
    "trainannot",
    "truth",
    "groundtruth",
}
_TRAIN = {"train", "training"}
_TEST = {"val", "valid", "validation", "test", "testing"}

Chooser = Callable[[Path, list[str]], list[str]]


def walk(root: Path, choose: Chooser | None = None) -> list[str]:
    """Sorted paths of the images below `root`, relative to it. Links are followed, hidden files are not."""
    if not root.is_dir():
        raise GkdError(f"{root} is not a folder.")

    def visit(folder: Path, prefix: str, above: frozenset[str]) -> Iterator[str]:
        real = os.path.realpath(folder)
        if any(Path(outer).is_relative_to(real) for outer in above):  # A link back up would never end.
            return
        folders = []
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir"):
                    continue
                if entry.is_dir():
                    folders.append(entry.name)
                elif entry.name.lower().endswith(EXTENSIONS):
                    yield prefix + entry.name
        for name in choose(folder, folders) if choose else folders:
            yield from visit(folder / name, f"{prefix}{name}/", above | {real})

    return sorted(visit(root, "", frozenset()))


def pairing_key(name: str) -> str:
    """A path without its extension. macOS and Linux spell accents differently, so they are normalised."""
    return unicodedata.normalize("NFC", os.path.splitext(name)[0])


def split_masks_beside(names: list[str]) -> tuple[list[str], list[str]]:
    """Separate images from the masks that lie beside them, as `a_mask.png` does beside `a.jpg`."""
    keys = [pairing_key(name) for name in names]
    known = set(keys)
    is_mask = [(base := _PLAIN_MASK_SUFFIX.sub("", key)) != key and base in known for key in keys]
    flagged = list(zip(names, is_mask, strict=True))
    return [name for name, mask in flagged if not mask], [name for name, mask in flagged if mask]


def _having(names: list[str], words: set[str]) -> list[str]:
    return [name for name in names if words & set(re.findall("[a-z]+", name.lower()))]


def read_journal(folder: Path) -> dict[str, str]:
    """The files that `predict` wrote into a folder, each with a stamp of what it was made from."""
    return dict(read_json_lines(folder / JOURNAL))


def find_pictures(root: Path, training: bool) -> list[str]:
    """The images below `root` that are not masks or predictions. For training, val and test splits are left out too."""
    left_out: list[Path] = []
    predicted: set[str] = set()

    def choose(folder: Path, names: list[str]) -> list[str]:
        predicted.update(os.path.relpath(folder / name, root) for name in read_journal(folder))
        masks = _having(names, _MASKS)
        pictures = [name for name in _having(names, _PICTURES) if name not in masks]
        if masks and pictures:
            kept = [name for name in pictures if not (training and _having([name], _TEST))] or pictures
        elif _having(names, _TRAIN):
            kept = [name for name in names if name not in masks]
        else:  # Among unrelated folders, only a whole name counts: "face masks" may well hold pictures.
            kept = [name for name in names if name.lower() not in _MASKS]
        if training:
            train = _having(kept, _TRAIN)
            kept = train if train and _having(kept, _TEST) else [n for n in kept if n.lower() not in _TEST]
        left_out.extend(folder / name for name in sorted(set(names) - set(kept)))
        return kept

    pictures, masks = split_masks_beside([name for name in walk(root, choose) if name not in predicted])
    if left_out or masks:
        passed = some([*left_out, *masks])
        log.info("Left out as masks or held-out splits: %s. Name a folder directly to use it.", passed)
    return pictures
