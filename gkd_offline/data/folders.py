"""The layouts of a user's own folder."""

import contextlib
from pathlib import Path

from gkd_offline.data.discovery import pairing_key, split_masks_beside, walk
from gkd_offline.data.listing import Listing, MissingSplit, keyed
from gkd_offline.errors import GkdError
from gkd_offline.files import read_text

_IMAGES = ("images", "jpegimages", "image", "imgs", "img", "img_dir")
_MASKS = ("labels", "masks", "segmentationclass", "annotations", "label", "mask", "ann_dir", "gt")
_SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation")}
VOC_LISTS = "ImageSets/Segmentation"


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
    listing = _list_split(root, split)
    if split in _SPLITS["val"]:  # A dataset's val split is of its train split's domain.
        with contextlib.suppress(MissingSplit):
            listing.domain = _list_split(root, "train").domain
    return listing


def _list_split(root: Path, split: str | None) -> Listing:
    images, masks = _child(root, _IMAGES), _child(root, _MASKS)
    if split is not None:
        names = _SPLITS.get(split, (split,))
        if own := _child(root, names):
            return _list_split(own, None)
        if (ids := root / VOC_LISTS / f"{split}.txt").is_file():
            listing, wanted = _list_split(root, None), {line.strip() for line in read_text(ids).splitlines()}
            if absent := wanted - {key for key, _ in listing.images} - {""}:
                raise GkdError(f"{ids} lists {min(absent)}, which is not among the images.")
            return Listing(
                [entry for entry in listing.images if entry[0] in wanted],
                lambda: [entry for entry in listing.masks() if pairing_key(entry[1].name) in wanted],
                listing.domain,
            )
        images, masks = images and _child(images, names), masks and _child(masks, names)
        if images is None:
            raise MissingSplit(f"{root} has no split named {split}.")
    folder = images or root
    pictures, beside = split_masks_beside(walk(folder, lambda at, names: [n for n in names if at / n != masks]))

    def list_masks() -> list[tuple[str, Path]]:
        if masks is None and not beside:
            raise GkdError(
                f"{root} needs images/ beside labels/ or masks/, or JPEGImages/ beside SegmentationClass/. "
                f"For a public dataset, name its kind, as in cityscapes:{root}."
            )
        return keyed(masks, walk(masks)) if masks else keyed(folder, beside)

    return Listing(keyed(folder, pictures), list_masks, str(folder.resolve()))
