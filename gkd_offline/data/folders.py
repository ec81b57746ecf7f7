"""The layouts of a user's own folder."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from gkd_offline.data.discovery import pairing_key, split_masks_beside, walk
from gkd_offline.data.listing import Listing, MissingSplit, keyed
from gkd_offline.errors import GkdError
from gkd_offline.files import read_text

_IMAGES = ("images", "jpegimages", "image", "imgs", "img", "img_dir")
_MASKS = ("labels", "masks", "segmentationclass", "annotations", "label", "mask", "ann_dir", "gt")
_SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation")}
VOC_LISTS = "ImageSets/Segmentation"


class _Place(NamedTuple):
    """Where a split's files lie."""

    root: Path
    images: Path
    masks: Path | None
    ids: Path | None = None
    """A list that picks the split out of folders which hold every split."""


def _child(folder: Path, names: tuple[str, ...]) -> Path | None:
    children = {child.name.lower(): child for child in folder.iterdir() if child.is_dir()}
    return next((children[name.lower()] for name in names if name.lower() in children), None)


def has_splits(root: Path) -> bool:
    if (root / VOC_LISTS / "train.txt").is_file():
        return True
    images = _child(root, _IMAGES)
    names = {child.name.lower() for child in (images or root).glob("[!.]*") if child.is_dir()}
    splits = names & {*_SPLITS["train"], *_SPLITS["val"], "test"}
    # In images/{bus,car,train}, "train" is a vehicle.
    return bool(splits - {"test"}) and (images is None or len(splits) > 1 or splits == names)


def list_folder(root: Path, split: str | None) -> Listing:
    """SPLIT/images, images/SPLIT, VOC's lists, or no splits at all."""
    place = _locate(root, split)
    domain = place.images
    if split in _SPLITS["val"]:  # A dataset's val split is of its train split's domain.
        with contextlib.suppress(MissingSplit):
            domain = _locate(root, "train").images
    listing = _list_files(place, str(domain.resolve()))
    return _only_listed(listing, place.ids) if place.ids else listing


def _locate(root: Path, split: str | None) -> _Place:
    images, masks = _child(root, _IMAGES), _child(root, _MASKS)
    if split is None:
        return _Place(root, images or root, masks)
    names = _SPLITS.get(split, (split,))
    if own := _child(root, names):
        return _locate(own, None)
    if (ids := root / VOC_LISTS / f"{split}.txt").is_file():
        return _Place(root, images or root, masks, ids)
    if (images := images and _child(images, names)) is None:
        raise MissingSplit(f"{root} has no split named {split}.")
    return _Place(root, images, masks and _child(masks, names))


def _only_listed(listing: Listing, ids: Path) -> Listing:
    wanted = {line.strip() for line in read_text(ids).splitlines()}
    if absent := wanted - {key for key, _ in listing.images} - {""}:
        raise GkdError(f"{ids} lists {min(absent)}, which is not among the images.")
    return Listing(
        [entry for entry in listing.images if entry[0] in wanted],
        lambda: [entry for entry in listing.masks() if pairing_key(entry[1].name) in wanted],
        listing.domain,
    )


def _list_files(place: _Place, domain: str) -> Listing:
    root, folder, masks, _ = place
    pictures, beside = split_masks_beside(walk(folder, lambda at, names: [n for n in names if at / n != masks]))

    def list_masks() -> list[tuple[str, Path]]:
        if masks is None and not beside:
            raise GkdError(
                f"{root} needs images/ beside labels/ or masks/, or JPEGImages/ beside SegmentationClass/. "
                f"For a public dataset, name its kind, as in cityscapes:{root}."
            )
        return keyed(masks, walk(masks)) if masks else keyed(folder, beside)

    return Listing(keyed(folder, pictures), list_masks, domain)
