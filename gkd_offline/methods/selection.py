"""Choosing the labelled images that train a head and those that validate it."""

import logging
import math

import numpy as np

from gkd_offline.data.checks import usable, with_pairs
from gkd_offline.data.classes import IGNORE
from gkd_offline.data.datasets import Dataset, open_datasets
from gkd_offline.data.listing import MissingSplit
from gkd_offline.errors import GkdError
from gkd_offline.settings.training import SegmentSettings

log = logging.getLogger(__name__)
MAX_HELD_OUT = 100


def select_data(settings: SegmentSettings) -> tuple[list[Dataset], list[Dataset]]:
    """The training and validation data. Unless --val says otherwise, both come from the source domains."""
    train: list[Dataset] = []
    val: list[Dataset] = []

    def opened(text: str, split: str) -> list[Dataset]:
        known, ignored = (train[0].classes, train[0].ignore_label) if train else (None, settings.ignore_label)
        datasets = open_datasets(text, split, settings.classes, ignored, known)
        return [usable(data, settings.skip_bad_pairs) for data in datasets]

    for text in settings.data:
        sources = opened(text, "train")
        train += sources
        if settings.val or not settings.val_fraction:
            continue
        own = sources[0].ref.own_val_split()
        try:
            val += opened(str(own), "val") if own else []
        except MissingSplit:
            own = None
        if own is None:
            split = [_hold_out(data, settings.val_fraction) for data in sources]
            train[-len(sources) :] = [kept for kept, _ in split]
            val += [held for _, held in split]
    for text in settings.val:
        val += opened(text, "val")
    if all(data.ref.layout for data in train + val) and (settings.classes or settings.ignore_label is not None):
        raise GkdError("--classes and --ignore-label are for your own folders. A public dataset brings its own.")
    shares = [_take(data, math.ceil(len(data.pairs) * settings.label_fraction), settings.seed)[0] for data in train]
    return shares, list(filter(_is_labelled, val))


def _is_labelled(data: Dataset) -> bool:
    labelled = any((data.labels.read(pair.mask) != IGNORE).any() for pair in data.pairs)
    if data.pairs and not labelled:
        log.warning("The validation images of %s have no labelled pixel, so they choose nothing.", data.name)
    return labelled


def _hold_out(data: Dataset, share: float) -> tuple[Dataset, Dataset]:
    """The split is the same for every --seed, so that runs can be compared."""
    count = min(MAX_HELD_OUT, len(data.pairs) - 1, max(1, round(len(data.pairs) * share)))
    held, kept = _take(data, count, 2**32)
    return kept, held


def _take(data: Dataset, count: int, seed: int) -> tuple[Dataset, Dataset]:
    """A seeded choice of pairs, and the rest. Smaller choices lie within larger ones."""
    order = np.random.default_rng(seed).permutation(len(data.pairs))
    chosen, rest = (with_pairs(data, [data.pairs[i] for i in sorted(part)]) for part in (order[:count], order[count:]))
    return chosen, rest
