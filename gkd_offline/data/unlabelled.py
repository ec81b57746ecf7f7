"""From an --images argument to image files."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from gkd_offline.data.discovery import PREDICTIONS, Account, sample
from gkd_offline.data.images import PLAIN, Reading, read_image
from gkd_offline.data.listing import Listing, MissingSplit
from gkd_offline.data.pictures import choose_pictures
from gkd_offline.data.references import DataRef
from gkd_offline.data.tree import SPELLINGS
from gkd_offline.errors import GkdError

Box = tuple[int, int, int, int]
"""Left, top, right, bottom."""
_ISPRS = {"potsdam": r".+/top_potsdam_\d+_\d+_\w+\.tiff?", "vaihingen": r".+/top_mosaic_09cm_area\d+\w*\.tiff?"}


class ImageFile(NamedTuple):
    path: str
    """Absolute. Text, because a million Path objects are slow and large."""
    name: str
    """Relative to the folder that was given."""
    window: Box | None = None
    """The part of a large image that counts as an image of its own."""
    reading: Reading = PLAIN

    def read(self) -> Image.Image:
        """The whole picture."""
        return read_image(Path(self.path), reading=self.reading)


class Found(NamedTuple):
    by_source: list[tuple[DataRef, list[ImageFile]]]
    account: Account

    @property
    def files(self) -> list[ImageFile]:
        return [file for _, files in self.by_source for file in files]


def find_images(sources: Sequence[str], training: bool = True) -> list[ImageFile]:
    return find_pictures(sources, training).files


def find_pictures(sources: Sequence[str], training: bool = True) -> Found:
    """The pictures in files, folders and datasets, each once. For training, never val or test images."""
    by_source, total, seen = [], Account(), set[str]()
    for source in sources:
        ref, account = DataRef.parse(source), Account()
        if ref.root.is_file() and not ref.file:
            files = [ImageFile(os.path.abspath(ref.root), ref.root.name)]
            account.used[str(ref.root.parent)] += 1
        else:
            ref, files, account = _in_folder(ref, training)
        if not files:
            raise GkdError(" ".join([f"{source} holds no images.", *account.sentences().values()]))
        by_source.append((ref, list({file.path: file for file in files if file.path not in seen}.values())))
        seen.update(file.path for file in files)
        total += account
    total.tell()
    return Found(by_source, total)


def _in_folder(ref: DataRef, training: bool) -> tuple[DataRef, list[ImageFile], Account]:
    if training and not (ref.is_described or ref.split):
        ref = _with_split_lists(ref)
    root, account = os.path.abspath(ref.tree.root), Account()
    if ref.is_described or ref.split:
        files = []
        for listing in _listings(ref, training):
            folder = next(iter(listing.account.used))  # The masks' folders follow it, and are not used here.
            account += Account(Counter({folder: len(listing.images)}), listing.account.passed)
            reading = Reading(listing.description.bands)
            names = ((os.path.abspath(path), Path(os.path.relpath(path, root)).as_posix()) for path in listing.images)
            files += [ImageFile(path, name, None, reading) for path, name in names]
        return ref, files, account
    found = ref.tree.files("")
    found.account_for_others(ref.root, account)
    account.pass_over(PREDICTIONS, (ref.root / name for name in found.predicted.intersection(found.pictures)))
    pictures = [name for name in found.pictures if name not in found.predicted]
    chosen = sorted(choose_pictures(ref.root, pictures, training, account))
    tops = Counter(name.partition("/")[0] if "/" in name else "" for name in chosen)
    account.used.update({str(ref.root / top): n for top, n in (tops if len(tops) <= 20 else {"": len(chosen)}).items()})
    return ref, [ImageFile(os.path.join(root, name), name) for name in chosen], account


def _with_split_lists(ref: DataRef) -> DataRef:
    """Where lists divide the splits, no folder's name keeps the held-out images out."""
    if any(name.endswith(".txt") for name in ref.tree.files("").others) and ref.layouts[0].lists:
        return replace(ref, split="train")
    pictures = ref.tree.files("").pictures
    kinds = [kind for kind, tile in _ISPRS.items() if any(re.fullmatch(tile, name) for name in sample(pictures, 64))]
    if len(kinds) == 1:
        with contextlib.suppress(MissingSplit):
            replace(ref, kind=kinds[0]).listings("train")
            return replace(ref, kind=kinds[0])
    return ref


def _listings(ref: DataRef, training: bool) -> list[Listing]:
    """Training takes the train split. Prediction takes a public dataset's val split, and every split of a user's."""
    if training or ref.split or ref.is_public or not ref.has_splits:
        return ref.listings("train" if training else "val")
    listings: list[Listing] = []
    for split in SPELLINGS:
        with contextlib.suppress(MissingSplit):
            listings += ref.listings(split)
    return listings or ref.listings("val")
