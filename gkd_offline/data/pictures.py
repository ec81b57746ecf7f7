"""Telling the pictures in an undescribed folder from its masks and its held-out splits.

A word in a folder's name is never enough: `ski_mask` and `test_tube` hold pictures.
"""

import os
import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from gkd_offline.data.discovery import Account, normalised, sample
from gkd_offline.data.folders import BESIDE
from gkd_offline.data.images import UnreadableImage
from gkd_offline.data.masks import read_mask

_PICTURES = r"images?|imgs?|img_dir|jpegimages|rgb|rgb_anon|leftimg8bit"
_MASKS = (
    r"masks?|labels?|ann|anns|annot|annotations?|ann_dir|gts?|gtfine|gtcoarse|ground[ _-]?truth|instances|panoptic|ss"
    r"|segmentation(?:class|object)"
)
_TRAIN, _HELD_OUT = r"train(?:ing)?(?:\d*|_extra)", r"(?:val|valid|validation|test|testing)\d*"
_SPLIT = f"{_TRAIN}|{_HELD_OUT}"
MASKS, HELD_OUT = "masks", "images of held-out splits (name such a folder directly to use it)"
OUTSIDE = "pictures outside a dataset's training images (name such a folder directly to use it)"


def _is(name: str, first: str, second: str | None = None) -> bool:
    """Whether a whole name is `first`, or `first` and `second` joined in either order."""
    joined = f"(?:{first})[ _-]?(?:{second})|(?:{second})[ _-]?(?:{first})"
    return re.fullmatch(joined if second else first, name, re.I) is not None


def choose_pictures(root: Path, paths: list[str], training: bool, account: Account) -> list[str]:
    """Of the pictures below `root`, those that are no masks. For training, val and test splits are left out too."""
    files: list[str] = []
    folders: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        top, slash, rest = path.partition("/")
        (folders[top] if slash else files).append(rest or path)
    beside = _masks_beside(files)
    account.pass_over(MASKS, (root / name for name in beside))
    chosen = [name for name in files if name not in beside]
    reasons = _reasons(root, folders, training)
    for name, own in folders.items():
        if name in reasons:
            account.pass_over(reasons[name], (os.path.join(root, name, path) for path in own))
        else:
            chosen += [f"{name}/{path}" for path in choose_pictures(root / name, own, training, account)]
    return chosen


def _reasons(root: Path, folders: dict[str, list[str]], training: bool) -> dict[str, str]:
    """Why each of the folders that are left out is."""
    pictures = [name for name in folders if _is(name, _PICTURES) or _is(name, _PICTURES, _SPLIT)]
    reasons = {name: MASKS for name, own in folders.items() if _holds_masks(root / name, own, bool(pictures))}
    train = [name for name in folders if _is(name, _TRAIN) or _is(name, _TRAIN, _PICTURES)]
    held_out = [name for name in folders if _is(name, _HELD_OUT) or _is(name, _HELD_OUT, _PICTURES)]
    if reasons and pictures:  # A dataset's root.
        reasons = {name: OUTSIDE for name in folders if name not in (*pictures, *train, *held_out)} | reasons
    if training:
        others = {name: OUTSIDE for name in folders if name not in (*train, *pictures)} if train and held_out else {}
        reasons = others | dict.fromkeys(held_out, HELD_OUT) | reasons
    return reasons


def _holds_masks(folder: Path, paths: list[str], beside_pictures: bool) -> bool:
    name = folder.name
    if _is(name, _MASKS, _SPLIT) or (_is(name, _MASKS) and beside_pictures):
        return True
    if not re.search(f"(?<![a-z])(?:{_MASKS}|seg|segmentations?|trimaps?)(?![a-z])", name, re.I):
        return False
    shades = [_shades(folder / path) for path in sample(paths, 8)]
    return None not in shades and (_is(name, _MASKS) or any(count != 1 for count in shades))


def _shades(path: Path) -> int | None:
    """How many values a file holds, if it is made of flat areas or of a few values, as a mask is."""
    try:
        values = read_mask(path).values
    except UnreadableImage:
        return None
    plane = values[:: 1 + len(values) // 256].sum(2, dtype=np.int64)  # Some rows are enough.
    count = len(np.unique(plane))
    is_flat = plane.shape[1] > 1 and (plane[:, 1:] == plane[:, :-1]).mean() > 0.85
    return count if count <= 32 or is_flat else None


def _masks_beside(names: list[str]) -> set[str]:
    """`a_mask.png` beside `a.jpg`, or beside `a_sat.jpg`."""
    masks = {name: normalised(match[1]) for name in names if (match := BESIDE.fullmatch(name))}
    if not masks:
        return set()
    stems = {normalised(os.path.splitext(name)[0]) for name in names if name not in masks}
    bases = {re.sub(r"[_.-][^_.-]+$", "", stem) for stem in stems}
    is_photo = re.compile(r"\.jpe?g$", re.I).search
    return {name for name, base in masks.items() if base in stems or (base in bases and not is_photo(name))}
