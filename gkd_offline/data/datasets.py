"""From a DATA argument to labelled datasets."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from gkd_offline.data.class_files import read_class_file
from gkd_offline.data.class_map import ClassMap
from gkd_offline.data.classes import IGNORE, Classes
from gkd_offline.data.description import Description
from gkd_offline.data.discovery import Account
from gkd_offline.data.folders import refuse_if_doubtful, undescribed, unexplained
from gkd_offline.data.labels import LabelMap, Mask
from gkd_offline.data.listing import STRAYS, Listing, Pair
from gkd_offline.data.meanings import (
    chosen_class_file,
    ignoring,
    make_labels,
    meaning_of_255,
    read_legend,
    refuse_contradiction,
)
from gkd_offline.data.references import DataRef, split_name
from gkd_offline.errors import GkdError, some

log = logging.getLogger(__name__)


class NoMasks(GkdError):
    pass


@dataclass(frozen=True)
class Dataset:
    name: str
    ref: DataRef
    split: str | None
    description: Description
    pairs: list[Pair]
    unpaired: list[str]
    """A sentence for each image that has no single mask."""
    spare_masks: list[Mask]
    account: Account
    classes: Classes
    labels: LabelMap
    ignore_label: int | None
    """For a model to remember."""
    class_map: ClassMap | None
    """What gave it its classes. A model's predictions go through it too."""


def open_datasets(
    text: str,
    split: str,
    class_file: Path | None,
    ignore_label: int | None,
    known: Classes | None = None,
    known_ignore: int | None = None,
    class_map: ClassMap | None = None,
) -> list[Dataset]:
    """The datasets that [NAME=]DATA stands for: one, or one for each part. `split` is the default split.

    `known` and `known_ignore` are a model's. A folder that names no classes has those. Data with other classes
    needs a `class_map`, and then has the shared ones.
    """
    name, data = split_name(text)
    ref = DataRef.parse(data)
    datasets = []
    for listing in _labelled_listings(ref, split):
        description = _with_classes(ref, listing, ref.class_file(split), class_file, known)
        classes, labels = _labels(ref, description, listing)
        is_alike = known.names == classes.names if known else known_ignore == IGNORE
        inherits = ignore_label is None and is_alike and listing.description.ignore is None
        own_ignore = known_ignore if inherits else ignore_label
        if not ref.is_public:
            labels, own_ignore = _with_ignored(labels, listing, own_ignore)
        full_name = "/".join(filter(None, (name or ref.name, listing.part)))
        if class_map:
            indices = class_map.indices(classes.names)
            if left_out := [own for own, index in zip(classes.names, indices, strict=True) if index == IGNORE]:
                log.info("%s: the class map leaves %s unlabelled.", full_name, some(left_out, 30))
            classes, labels = class_map.classes, labels.relabelled(indices)
            own_ignore = None if own_ignore != IGNORE else own_ignore  # It is no value of the shared classes.
        elif known and classes.names != known.names:
            raise GkdError(
                f"{data} has the classes {some(classes.names, 12)}, but {some(known.names, 12)} are expected. "
                "Give --class-map FILE, with a line such as `vehicle: [car, truck]` for each class that they share."
            )
        own_split = ref.split or (split if ref.has_splits else None)
        found = listing.pairs, listing.unpaired, listing.spare_masks, listing.account
        datasets.append(Dataset(full_name, ref, own_split, description, *found, classes, labels, own_ignore, class_map))
    return datasets


def _labelled_listings(ref: DataRef, split: str) -> list[Listing]:
    """A proposed description must pair the folder's files, and account for the rest."""
    if not ref.is_described and not ref.split and not ref.tree.files("").pictures:
        ref.tree.files("").account_for_others(ref.root, account := Account())
        raise GkdError(" ".join([f"{ref.root} holds no images.", *account.sentences().values()]))
    listings = ref.listings(split)
    first = listings[0]
    if ref.is_described:
        if not any(listing.masks for listing in listings):
            wanted = " or ".join(first.description.masks) or "nothing, since the description has no `masks`"
            raise NoMasks(f"{ref.tree.root} has no masks for {first.images[0]}: they are looked for as {wanted}.")
        return listings
    strays = unexplained(ref.tree, first.description)
    if not first.masks:
        raise NoMasks(undescribed(ref.tree, f"has no masks that pair with {first.images[0]} by a known convention"))
    refuse_if_doubtful(ref.tree, first, strays)
    first.account.pass_over(STRAYS, (ref.root / path for path in strays))
    return listings


def _with_classes(
    ref: DataRef, listing: Listing, own_file: Path | None, given: Path | None, known: Classes | None
) -> Description:
    """The description, with the classes of a class file or of a model if it names none."""
    description = listing.description
    if description.classes:
        if given and not ref.is_public:
            refuse_contradiction(given, read_class_file(given).classes, ref.file, description.classes)
        return description
    if description.is_coco or description.legend:
        if given:
            raise GkdError(f"{ref.root} names its own classes, so leave out --classes. --class-map renames them.")
        return description
    if found := chosen_class_file(given, own_file):
        taken = {value for values in found.classes.values() for value in values}
        stated = (IGNORE,) if description.ignore is None and IGNORE not in taken else description.ignore or ()
        return description.model_copy(update={"classes": found.classes, "ignore": (*found.ignore, *stated)})
    if known is None:
        raise GkdError(f"{ref.root} has no classes.txt. Give --classes FILE, with one class name a line.")
    colours = [(colour,) for colour in known.colours] if known.colours else [()] * len(known.names)
    classes = {name: (index, *colours[index]) for index, name in enumerate(known.names)}
    return description.model_copy(update={"classes": classes})


def _labels(ref: DataRef, description: Description, listing: Listing) -> tuple[Classes, LabelMap]:
    try:
        legend = listing.legend or read_legend(description, ref.tree.root)
        classes, labels = make_labels(description, legend, lenient=ref.is_public)
    except ValueError as error:
        raise GkdError(f"{ref.file or ref.root}: {str(error).rstrip('.')}.") from None
    if ref.is_public:
        cure = "Check the dataset's kind."
    elif listing.description.classes:
        cure = f"List it under a class or under `ignore` in {ref.file}."
    else:
        numbers = sorted(value for value, label in labels.values.items() if label != IGNORE)
        cure = (
            f"The classes are {some(numbers, 12)}. Fix the class file, or give --ignore-label if it means unlabelled."
        )
    return classes, replace(labels, cure=cure, trust_indices=ref.is_public or description.palette == "indices")


def _with_ignored(labels: LabelMap, listing: Listing, ignore_label: int | None) -> tuple[LabelMap, int | None]:
    """Settle what 255 means beside two classes, and add the ignore label."""
    stated = listing.description.ignore is not None or listing.description.is_coco or ignore_label == IGNORE
    if labels.values == {0: 0, 1: 1, IGNORE: IGNORE} and not stated:
        meaning = meaning_of_255(labels, (pair.mask for pair in listing.pairs))
        if meaning == 1:
            labels = replace(labels, values={**labels.values, 255: 1})
        elif meaning == IGNORE and ignore_label is None:
            ignore_label = IGNORE  # It must mean the same in splits that have no 1.
    return labels if ignore_label is None else ignoring(labels, ignore_label), ignore_label


def with_pairs(data: Dataset, pairs: list[Pair]) -> Dataset:
    return replace(data, pairs=pairs, unpaired=[], spare_masks=[])
