"""`gkd check`: everything that is wrong with a dataset, at once."""

import contextlib
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gkd_offline.data.checks import size_problem
from gkd_offline.data.class_map import read_class_map
from gkd_offline.data.classes import IGNORE
from gkd_offline.data.datasets import Dataset, NoMasks, open_datasets
from gkd_offline.data.discovery import Account
from gkd_offline.data.images import UnreadableImage, read_image
from gkd_offline.data.labels import UnknownValues
from gkd_offline.data.listing import UNLISTED, MissingSplit, Pair
from gkd_offline.data.references import DataRef, split_name
from gkd_offline.errors import GkdError
from gkd_offline.progress import progress
from gkd_offline.settings.base import command
from gkd_offline.settings.data import CheckSettings

_KINDS = ("unreadable", "missing_pairs", "size_mismatches", "unknown_values", "no_labels")


@dataclass
class _Findings:
    """Of one pair."""

    problems: list[tuple[str, str]] = field(default_factory=list)
    unknown: list[Any] = field(default_factory=list)
    pixels: NDArray[np.int64] = field(default_factory=lambda: np.zeros(IGNORE + 1, np.int64))


@command(CheckSettings, "data")
def check_data(settings: CheckSettings) -> dict[str, Any]:
    """Read every image and mask. Lists all problems and counts each class's pixels; `ok` tells the result."""
    splits, account = _all_splits(settings)
    datasets = [data for own in splits.values() for data in own]
    problems: dict[str, list[str]] = {kind: [] for kind in _KINDS}
    pixels, images = np.zeros((2, IGNORE + 1), np.int64)
    unknown: Counter[str] = Counter()
    for data in datasets:
        account += data.account
        problems["missing_pairs"] += [*data.unpaired, *(f"{mask} has no image" for mask in data.spare_masks)]
        with ThreadPoolExecutor(os.cpu_count()) as pool, progress(data.name, len(data.pairs), "pair") as bar:
            for found in pool.map(partial(_check_pair, data), data.pairs):
                bar.update()
                for kind, message in found.problems:
                    problems[kind].append(message)
                unknown.update(map(str, found.unknown))
                pixels += found.pixels
                images += found.pixels > 0
        if data is datasets[0] and pixels[IGNORE] and not pixels[:IGNORE].any():
            problems["no_labels"].append(f"{data.name} has no labelled pixel. Check its classes and its ignore label.")
    if len(splits) > 1:
        account.passed.pop(UNLISTED, None)  # Each split's list passes over the others' images.
    pairs = sum(len(data.pairs) for data in datasets)
    if datasets[0].description.skip_wrong_sizes and len(problems["size_mismatches"]) < pairs:
        account.pass_over("images whose masks are published with another size", problems["size_mismatches"])
        problems["size_mismatches"] = []
    names = datasets[0].classes.names
    return {
        "ok": not any(problems.values()),
        "splits": list(splits),
        "pairs": pairs,
        **account.summary(),
        "problems": problems,
        "unknown": dict(unknown.most_common(256)),
        "classes": {name: {"pixels": int(pixels[i]), "images": int(images[i])} for i, name in enumerate(names)},
        "ignored_pixels": int(pixels[IGNORE]),
    }


def _all_splits(settings: CheckSettings) -> tuple[dict[str, list[Dataset]], Account]:
    """The split that was named. Otherwise train and val, and the test split of a user's own dataset."""
    ref, class_map = DataRef.parse(split_name(settings.data)[1]), read_class_map(settings.class_map)
    every = ["train", "val", *["test"] * (not ref.is_public)]
    splits: dict[str, list[Dataset]] = {}
    missing, account = [], Account()
    known, known_ignore = None, None
    for split in [ref.split] if ref.split else every if ref.has_splits else ["all"]:
        try:
            options = settings.classes, settings.ignore_label, known, known_ignore, class_map
            splits[split] = open_datasets(settings.data, split, *options)
        except MissingSplit as error:
            missing.append(error)
        except NoMasks:
            if split != "test" or not splits:
                raise
            account.pass_over("test images that have no masks", ref.listings(split)[0].images)
        else:
            known, known_ignore = splits[split][0].classes, splits[split][0].ignore_label
    if not splits:
        raise missing[0]
    account.pass_over("images in none of these splits (name another as folder:DIR:SPLIT)", ref.beyond(list(splits)))
    return splits, account


def _check_pair(data: Dataset, pair: Pair) -> _Findings:
    found = _Findings()
    try:
        read_image(pair.image, reading=pair.reading)
    except UnreadableImage as error:
        found.problems.append(("unreadable", str(error)))
    try:
        found.pixels = np.array(Image.fromarray(data.labels.read(pair.mask)).histogram())
    except UnknownValues as error:
        found.problems.append(("unknown_values", str(error)))
        found.unknown = error.values
    except GkdError as error:
        found.problems.append(("unreadable", str(error)))
    with contextlib.suppress(UnreadableImage):
        if mismatch := size_problem(pair):
            found.problems.append(("size_mismatches", mismatch))
    return found
