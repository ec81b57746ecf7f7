"""`gkd check`: everything that is wrong with a dataset, at once."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gkd_offline.data.checks import size_problem
from gkd_offline.data.classes import IGNORE
from gkd_offline.data.datasets import DataRef, Dataset, open_datasets, split_name
from gkd_offline.data.images import UnreadableImage, read_image
from gkd_offline.data.listing import MissingSplit, Pair
from gkd_offline.errors import GkdError
from gkd_offline.progress import progress
from gkd_offline.settings.base import command
from gkd_offline.settings.data import CheckSettings


@command(CheckSettings, "data")
def check_data(settings: CheckSettings) -> dict[str, Any]:
    """Read every image and mask. Lists all problems and counts each class's pixels; `ok` tells the result."""
    splits = _all_splits(settings)
    datasets = [data for own in splits.values() for data in own]
    problems: dict[str, list[str]] = {
        "unreadable": [],
        "missing_pairs": [],
        "size_mismatches": [],
        "unknown_values": [],
    }
    pixels, images = np.zeros((2, IGNORE + 1), np.int64)
    for data in datasets:
        problems["missing_pairs"] += [
            *data.pairing.unpaired,
            *(f"{mask} has no image" for mask in data.pairing.spare_masks),
        ]
        with ThreadPoolExecutor(os.cpu_count()) as pool, progress(data.name, len(data.pairs), "pair") as bar:
            for found, counts in pool.map(partial(_check_pair, data), data.pairs):
                bar.update()
                for kind, message in found:
                    problems[kind].append(message)
                pixels += counts
                images += counts > 0
    names = datasets[0].classes.names
    return {
        "ok": not any(problems.values()),
        "splits": list(splits),
        "pairs": sum(len(data.pairs) for data in datasets),
        "problems": problems,
        "classes": {name: {"pixels": int(pixels[i]), "images": int(images[i])} for i, name in enumerate(names)},
        "ignored_pixels": int(pixels[IGNORE]),
    }


def _all_splits(settings: CheckSettings) -> dict[str, list[Dataset]]:
    """The split that was named. Otherwise train and val, and the test split of a user's own folder."""
    ref = DataRef.parse(split_name(settings.data)[1])
    every = ["train", "val", *["test"] * (ref.layout is None)]
    splits, missing = {}, []
    for split in [ref.split] if ref.split else every if ref.has_splits else ["all"]:
        try:
            splits[split] = open_datasets(settings.data, split, settings.classes, settings.ignore_label)
        except GkdError as error:
            if not (isinstance(error, MissingSplit) or split == "test"):  # Test images often have no masks.
                raise
            missing.append(error)
    if not splits:
        raise missing[0]
    return splits


def _check_pair(data: Dataset, pair: Pair) -> tuple[list[tuple[str, str]], NDArray[np.int64]]:
    found, counts = [], np.zeros(IGNORE + 1, np.int64)
    try:
        read_image(pair.image)
    except UnreadableImage as error:
        found.append(("unreadable", str(error)))
    try:
        counts = np.array(Image.fromarray(data.labels.read(pair.mask)).histogram())
    except GkdError as error:
        found.append(("unreadable" if isinstance(error, UnreadableImage) else "unknown_values", str(error)))
    with contextlib.suppress(UnreadableImage):
        if mismatch := size_problem(pair):
            found.append(("size_mismatches", mismatch))
    return found, counts
