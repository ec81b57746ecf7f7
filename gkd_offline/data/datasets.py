"""From a DATA argument to labelled datasets."""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from gkd_offline.data.classes import IGNORE, Classes, find_class_file, read_classes
from gkd_offline.data.folders import has_splits, list_folder
from gkd_offline.data.images import UnreadableImage, read_mask
from gkd_offline.data.kinds import KINDS, Kind
from gkd_offline.data.labels import LabelMap
from gkd_offline.data.listing import Listing, Pair, Pairing, pair_up
from gkd_offline.digests import digest_of, files_fingerprint
from gkd_offline.errors import GkdError, some, suggestion


@dataclass(frozen=True)
class DataRef:
    """FOLDER, or KIND:FOLDER[:SPLIT]. The kind `folder` is a user's own."""

    kind: str
    root: Path
    split: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        kind, colon, rest = text.partition(":")
        if Path(text).exists() or not colon or len(kind) == 1:
            kind, rest = "folder", text
        elif kind not in (known := [*KINDS, "folder"]):
            raise GkdError(f"{text}: '{kind}' is not one of {', '.join(known)}.{suggestion(kind, known)}")
        folder, split = os.path.expanduser(rest), None
        if not Path(folder).exists() and ":" in folder[2:]:
            folder, _, split = folder.rpartition(":")
        if not folder or not Path(folder).exists():
            raise GkdError(f"{folder or text} does not exist.")
        return cls(kind, Path(folder), split)

    def __str__(self) -> str:
        return ":".join(filter(None, (self.kind, str(self.root.absolute()), self.split)))

    @property
    def layout(self) -> Kind | None:
        return KINDS.get(self.kind)

    @property
    def has_splits(self) -> bool:
        if not self.root.is_dir():
            raise GkdError(f"{self.root} is not a folder.")
        return self.layout.has_splits if self.layout else has_splits(self.root)

    def own_val_split(self) -> Self | None:
        """The val split that belongs to this train split. It may not exist."""
        split = self.split or "train"
        if self.has_splits and split.startswith("train") and split != "trainval":
            return replace(self, split="val" + split.removeprefix("training").removeprefix("train"))
        return None

    def listings(self, default_split: str) -> list[Listing]:
        default = default_split if self.has_splits else None
        split = self.split or default
        return self.layout.listings(self.root, split) if self.layout else [list_folder(self.root, split)]


@dataclass(frozen=True)
class Dataset:
    name: str
    ref: DataRef
    domain: str
    pairing: Pairing
    classes: Classes
    labels: LabelMap
    ignore_label: int | None

    @property
    def pairs(self) -> list[Pair]:
        return self.pairing.pairs


def open_datasets(
    text: str, split: str, class_file: Path | None, ignore_label: int | None, known: Classes | None = None
) -> list[Dataset]:
    """The datasets that [NAME=]DATA stands for: one, or one for each part. `split` is the default split.

    Given `known` classes, the data must have those, and has them if it lacks a class file.
    """
    name, data = split_name(text)
    ref = DataRef.parse(data)
    listings = ref.listings(split)
    name = name or (ref.kind if ref.layout else ref.split or ref.root.resolve().name)
    datasets = []
    for listing in listings:
        pairing = pair_up(listing)
        if not listing.images:
            raise GkdError(f"{data} holds no images.")
        if layout := ref.layout:
            classes = layout.classes
            labels = layout.labels if isinstance(layout.labels, LabelMap) else layout.labels(ref.root)
        else:
            file = class_file or find_class_file(ref.root)
            if (found := read_classes(file) if file else known) is None:
                raise GkdError(f"{data} has no classes.txt. Give --classes FILE, with one class name a line.")
            classes = found
            labels, ignore_label = _own_labels(found, ignore_label, pairing.pairs)
        if known and classes.names != known.names:
            raise GkdError(
                f"{data} has the classes {some(classes.names)}, but {some(known.names)} are expected. "
                "For your own folder, give the right class file as --classes."
            )
        full_name = f"{name}/{listing.part}" if listing.part else name
        datasets.append(Dataset(full_name, ref, listing.domain, pairing, classes, labels, ignore_label))
    return datasets


def split_name(text: str) -> tuple[str, str]:
    name, equals, data = text.partition("=")
    return (
        (name, os.path.expanduser(data))
        if equals and not set(name) & {"/", ":"} and not Path(text).exists()
        else ("", text)
    )


def _own_labels(classes: Classes, ignore_label: int | None, pairs: list[Pair]) -> tuple[LabelMap, int | None]:
    """The mapping, and the ignore label for a model to remember."""
    count = len(classes.names)
    values = {**{index: index for index in range(count)}, IGNORE: IGNORE}
    if count == 2 and ignore_label != IGNORE:
        if not _any_holds(pairs, 1):
            values[255] = 1  # Masks of 0 and 255 alone are binary.
        elif ignore_label is None and _any_holds(pairs, 255):
            ignore_label = IGNORE  # Beside a 1 it means "ignore", and must in splits that have no 1.
    if ignore_label is not None:
        values[ignore_label] = IGNORE
    colours = {colour: values[index] for index, colour in enumerate(classes.colours or ())}
    cure = f"The classes are 0 to {count - 1}. Fix the class file, or give --ignore-label if it means unlabelled."
    return LabelMap(values, colours, cure=cure), ignore_label


def _any_holds(pairs: list[Pair], value: int) -> bool:
    for pair in pairs:
        with contextlib.suppress(UnreadableImage):  # Reported where the mask is used.
            if (read_mask(pair.mask) == value).any():
                return True
    return False


def datasets_fingerprint(datasets: Iterable[Dataset]) -> str:
    return digest_of(
        (data.classes, sorted(data.labels.values.items()), files_fingerprint(p for pair in data.pairs for p in pair))
        for data in datasets
    )
