"""What can be wrong with a pair, and the cheap checks that come before training or testing."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gkd_offline.data.class_map import read_class_map
from gkd_offline.data.classes import IGNORE, Classes
from gkd_offline.data.coco import Drawing
from gkd_offline.data.datasets import Dataset, open_datasets, with_pairs
from gkd_offline.data.discovery import BEYOND_LIMIT, UNKNOWN_FORMATS, Account, sample
from gkd_offline.data.images import read_image, read_size
from gkd_offline.data.labels import LabelMap
from gkd_offline.data.listing import Pair
from gkd_offline.errors import GkdError, repeated, some
from gkd_offline.settings.tools import EvalSettings

log = logging.getLogger(__name__)
SAMPLED_MASKS = 32


def size_problem(pair: Pair) -> str | None:
    image, turned = read_size(pair.image)
    mask = pair.mask.size if isinstance(pair.mask, Drawing) else read_size(pair.mask)[0]
    if image == mask:
        return None
    why = ", once its EXIF turn is applied; the mask was drawn unturned" if turned and image == mask[::-1] else ""
    return f"{pair.mask} is {mask[0]}x{mask[1]} but {pair.image.name} is {image[0]}x{image[1]}{why}"


def read_pair(pair: Pair, labels: LabelMap) -> tuple[Image.Image, NDArray[np.uint8]]:
    image, mask = read_image(pair.image, reading=pair.reading), labels.read(pair.mask)
    if image.size != mask.shape[::-1]:
        raise GkdError(f"{pair.mask} and {pair.image} differ in size.")
    return image, mask


def usable(data: Dataset, skip_bad_pairs: bool, limit: int | None = None) -> Dataset:
    """Check the pairs' headers and a sample of the masks' values. Returns those that can be used, `limit` at most."""
    with ThreadPoolExecutor(8) as pool:
        mismatches = list(pool.map(size_problem, data.pairs))
    sound = [pair for pair, problem in zip(data.pairs, mismatches, strict=True) if problem is None]
    unread = sorted(data.account.passed.get(UNKNOWN_FORMATS, ())) if data.spare_masks else []
    unpaired = [*data.unpaired, *(f"{path} is one of the {UNKNOWN_FORMATS}" for path in unread)]
    problems = [*unpaired, *filter(None, mismatches)]
    if problems:
        summary = f"{data.name}: {len(problems)} of {len(problems) + len(sound)} images have no usable mask"
        expected = data.description.skip_wrong_sizes and not unpaired
        if not sound or not (skip_bad_pairs or expected):
            raise GkdError(f"{summary}: {some(problems, 3)}. `gkd check` lists all; --skip-bad-pairs leaves them out.")
        log.warning("%s and are left out: %s.", summary, some(problems, 3))
    pairs, account = sample(sound, limit), data.account + Account()
    account.pass_over("masks that have no image", map(str, data.spare_masks))
    account.pass_over(BEYOND_LIMIT, {pair.image for pair in sound} - {pair.image for pair in pairs})
    account.tell()
    account.pass_over("images with no usable mask", problems)
    for pair in sample(pairs, SAMPLED_MASKS):
        data.labels.read(pair.mask)
    return replace(with_pairs(data, pairs), account=account)


def is_labelled(data: Dataset) -> bool:
    return any((data.labels.read(pair.mask) != IGNORE).any() for pair in data.pairs)


def open_for_scoring(settings: EvalSettings, classes: Classes, ignore_label: int | None) -> list[Dataset]:
    """The checked domains on which to score a model that has these classes and this ignore label."""
    class_map = read_class_map(settings.class_map)
    if class_map:
        class_map.indices(classes.names)  # A mistake on the model's side is refused now too.
    options = settings.classes, settings.ignore_label, classes, ignore_label, class_map
    opened = [data for text in settings.data for data in open_datasets(text, "val", *options)]
    if twice := repeated(data.name for data in opened):
        raise GkdError(f"Two domains are called {twice[0]}. Name them: --data NAME=DATA.")
    datasets = [usable(data, settings.skip_bad_pairs, settings.limit) for data in opened]
    if unlabelled := [data.name for data in datasets if not is_labelled(data)]:
        raise GkdError(f"{unlabelled[0]} has no labelled pixel to score. Check --ignore-label.")
    return datasets
