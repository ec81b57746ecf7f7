"""ISPRS Potsdam and Vaihingen as downloaded: large TIFF tiles, split by their numbers."""

import re
from pathlib import Path

from gkd_offline.data.discovery import walk
from gkd_offline.data.listing import Listing, MissingSplit

TILE = re.compile(r"top_(?:potsdam_(\d+_\d+)|mosaic_09cm_area(\d+))(?:_(\w+))?\.tiff?$", re.I)
_VAIHINGEN_TRAIN = {1, 3, 5, 7, 11, 13, 15, 17, 21, 23, 26, 28, 30, 32, 34, 37}
_POTSDAM_FIRST_VAL_COLUMN = 13


def list_tiles(root: Path, split: str) -> Listing:
    """`split` is train or val. Potsdam's are RGB, and train-irrg or val-irrg give its other bands."""
    name, _, bands = split.lower().partition("-")
    files: dict[str, dict[str, Path]] = {"rgb": {}, "irrg": {}, "label": {}, "eroded": {}}
    for path in (root / relative for relative in walk(root)):
        if not (match := TILE.match(path.name)):
            continue
        potsdam, vaihingen, tag = match[1], match[2], (match[3] or "").lower()
        train = (
            int(potsdam.split("_")[1]) < _POTSDAM_FIRST_VAL_COLUMN if potsdam else int(vaihingen) in _VAIHINGEN_TRAIN
        )
        if tag.endswith("noboundary"):
            tag = "eroded"
        elif vaihingen and not tag:  # Its images and labels have the same names, in different folders.
            tag = "irrg" if path.parent.name.lower() in ("top", "images") else "label"
        if tag in files and name == ("train" if train else "val"):
            files[tag][potsdam or vaihingen] = path
    bands = bands or ("rgb" if files["rgb"] else "irrg")
    if bands not in ("rgb", "irrg") or not files[bands]:
        raise MissingSplit(f"{root} has neither img_dir/{split} nor ISPRS tiles of the split {split}.")
    masks = {**files["label"], **files["eroded"]}
    return Listing(list(files[bands].items()), lambda: list(masks.items()), f"{root.resolve()}:{bands}")
