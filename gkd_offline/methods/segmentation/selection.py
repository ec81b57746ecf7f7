"""Choosing the labelled images that train a head and those that validate it."""

import logging
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gkd_offline.data.checks import is_labelled, usable
from gkd_offline.data.class_map import read_class_map
from gkd_offline.data.classes import IGNORE
from gkd_offline.data.datasets import Dataset, open_datasets, with_pairs
from gkd_offline.data.discovery import Account
from gkd_offline.data.fingerprints import datasets_fingerprint
from gkd_offline.data.listing import MissingSplit, Pair
from gkd_offline.digests import digest_of, files_fingerprint
from gkd_offline.errors import GkdError
from gkd_offline.settings.training import SegmentSettings
from gkd_offline.training.record import Record, ancestry, read_run, run_holding
from gkd_offline.training.roster import Roster, Stamps, read_parts

log = logging.getLogger(__name__)
MAX_HELD_OUT = 100


@dataclass(frozen=True)
class Selection:
    train: list[Dataset]
    val: list[Dataset]
    inputs: dict[str, str]
    roster: Roster

    @property
    def account(self) -> Account:
        """Images that are held out of a dataset share its account."""
        accounts = {id(data.account): data.account for data in (*self.train, *self.val)}
        return sum(accounts.values(), Account())


class Choice(NamedTuple):
    """Some of a dataset's pairs."""

    pool: Dataset
    pairs: list[Pair]


def select_data(settings: SegmentSettings, attempt: Record | None = None) -> Selection:
    """Unless --val says otherwise, both parts come from the source domains. An unfinished run keeps its own."""
    train, val = _choose(settings)
    choices = [*train, *val]
    inputs = {"data": _fingerprint(train), "val": _fingerprint(val)}
    parts = [[_name(pool, pair) for pair in pairs] for pool, pairs in choices]
    roster = Roster(tuple(inputs), [_stamps(pool) for pool, _ in choices], parts)
    if attempt and attempt["result"] is None:
        roster = roster.as_begun(settings.out)
        if (
            attempt["format_version"] == 1
            and attempt.get("failed")
            and val
            and _kept_its_val(settings, attempt, inputs)
        ):
            roster = replace(roster, recalled=True)
    named = [{_name(pool, pair): pair for pair in pool.pairs} for pool, _ in choices]
    rows = zip(choices, named, roster.parts, strict=True)
    taken = [with_pairs(pool, [pairs[name] for name in part]) for (pool, _), pairs, part in rows]
    return Selection(taken[: len(train)], [data for data in taken[len(train) :] if data.pairs], inputs, roster)


def _kept_its_val(settings: SegmentSettings, attempt: Record, inputs: dict[str, str]) -> bool:
    """Format 1 lists no files. Its images count as mended if they lie where they did, with validation's unchanged."""
    return attempt["settings"]["data"] == list(settings.data) and attempt["inputs"]["val"] == inputs["val"]


def _choose(settings: SegmentSettings) -> tuple[list[Choice], list[Choice]]:
    train: list[Choice] = []
    val: list[Choice] = []
    class_map = read_class_map(settings.class_map)

    def opened(text: str, split: str) -> list[Choice]:
        # The first source's classes hold for all, unless each is mapped from its own.
        first = train[0].pool if train else None
        known = first.classes if first and not class_map else None
        options = settings.classes, settings.ignore_label, known, first.ignore_label if first else None, class_map
        found = (usable(data, settings.skip_bad_pairs) for data in open_datasets(text, split, *options))
        return [Choice(data, data.pairs) for data in found]

    for text in settings.data:
        sources = opened(text, "train")
        train += sources
        if settings.val or not settings.val_fraction:
            continue
        own = sources[0].pool.ref.own_val_split()
        try:
            val += opened(str(own), "val") if own else []
        except MissingSplit:
            own = None
        if own is None:
            split = [_hold_out(source, settings) for source in sources]
            train[-len(sources) :] = [kept for kept, _ in split]
            val += [held for _, held in split]
    for text in settings.val:
        val += opened(text, "val")
    if all(pool.ref.is_public for pool, _ in train + val) and settings.chosen & {"classes", "ignore_label"}:
        raise GkdError("--classes and --ignore-label are for your own folders. A public dataset brings its own.")
    shares = []
    for pool, pairs in train:  # Smaller shares lie within larger ones.
        order = np.random.default_rng(settings.seed).permutation(len(pairs))
        shares.append(
            Choice(pool, [pairs[i] for i in sorted(order[: math.ceil(len(pairs) * settings.label_fraction)])])
        )
    if unlabelled := [share.pool.name for share in shares if not is_labelled(with_pairs(*share))]:
        raise GkdError(f"{unlabelled[0]} has no labelled pixel to train on. Check its classes and --ignore-label.")
    return shares, list(filter(_is_labelled, val))


def _hold_out(source: Choice, settings: SegmentSettings) -> tuple[Choice, Choice]:
    """The split is the same for every --seed, so that runs can be compared."""
    pool, pairs = source
    count = min(MAX_HELD_OUT, len(pairs) - 1, max(1, round(len(pairs) * settings.val_fraction)))
    order = np.random.default_rng(2**32).permutation(len(pairs)).tolist()
    if settings.continues:  # What the model has trained on cannot judge it.
        learned = _learned(Path(settings.init))
        seen = [_name(pool, pair) in learned for pair in pairs]
        order.sort(key=seen.__getitem__)
    kept, held = (Choice(pool, [pairs[i] for i in sorted(part)]) for part in (order[count:], order[:count]))
    return kept, held


def _learned(model: Path) -> set[str]:
    """The names of the pairs that trained a model, or any model that it continues."""
    runs = ancestry(run_holding(model) or model)
    return {name for run in runs for part in read_parts(run)[: len(read_run(run).get("sources", ()))] for name in part}


def _is_labelled(choice: Choice) -> bool:
    labelled = is_labelled(with_pairs(*choice))
    if choice.pairs and not labelled:
        log.warning("The validation images of %s have no labelled pixel, so they choose nothing.", choice.pool.name)
    return labelled


def _fingerprint(choices: list[Choice]) -> str:
    return datasets_fingerprint(with_pairs(*choice) for choice in choices)


def _name(data: Dataset, pair: Pair) -> str:
    return os.path.relpath(pair.image, data.ref.tree.root)


def _stamps(data: Dataset) -> Stamps:
    """A stamp changes with a pair's files, and with what its mask's values mean."""
    tables = data.labels.values, data.labels.colours
    meanings = ((mark, data.classes.names[i]) for table in tables for mark, i in sorted(table.items()) if i != IGNORE)
    labels = digest_of(meanings)
    return {_name(data, pair): f"{files_fingerprint(pair.files)}{labels}" for pair in data.pairs}
