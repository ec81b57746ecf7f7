"""Proposing a description for a folder that has none, from a few exact conventions."""

import os
import re
from collections import Counter
from collections.abc import Iterable

from gkd_offline.data.description import DESCRIPTION, Description
from gkd_offline.data.listing import Listing
from gkd_offline.data.patterns import Pattern
from gkd_offline.data.tree import SPELLINGS, Tree, spellings
from gkd_offline.errors import GkdError, some

IMAGE_FOLDERS = ("images", "jpegimages", "image", "imgs", "img", "img_dir")
MASK_FOLDERS = ("labels", "masks", "segmentationclass", "annotations", "label", "mask", "ann_dir", "gt")
BESIDE = re.compile(r"(.+)([_.-](?:masks?|labels?|gt|seg|segmentation))\.[^./]+", re.I)
_VOC_LISTS = "ImageSets/Segmentation/"
_OTHER_LISTS = ("ImageSets/{split}.txt", "splits/{split}.txt", "{split}.txt")
_COCO_FILES = ("_annotations.coco.json", "annotations.json", "annotations/instances_default.json")
_SPLIT_NAMES = {name for names in SPELLINGS.values() for name in names}
_SPLIT_WORD = re.compile(rf"(?<![a-z])(?:{'|'.join(_SPLIT_NAMES)})(?![a-z])", re.I)
_BY_PRODUCTS = re.compile(r"(.+/)?Segmentation(Object|Class(PNG|Npy|Visualization))\w*/.+")
"""What VOC and labelme write beside their masks."""


def _below(paths: Iterable[str], folder: str) -> list[str]:
    return [path.removeprefix(folder) for path in paths if path.startswith(folder)]


def _folders(paths: Iterable[str]) -> dict[str, str]:
    """The folders at the top of some paths, each with a slash, by their names in lower case."""
    return {top.lower(): f"{top}/" for top in {path.partition("/")[0] for path in paths if "/" in path}}


def _folder(paths: Iterable[str], names: Iterable[str]) -> str:
    folders = _folders(paths)
    return next((folders[name.lower()] for name in names if name.lower() in folders), "")


def recognise(tree: Tree, split: str | None) -> Description:
    """SPLIT/images, images/SPLIT, split lists, or no splits at all. `split` is one that the user named."""
    files = tree.files("")
    wanted = spellings(split) if split else [*SPELLINGS["train"], *SPELLINGS["val"]]
    outer = _folder(files.pictures, wanted) if split or not _folder(files.pictures, IMAGE_FOLDERS) else ""
    inside = _below(files.pictures, outer)
    images, masks = _folder(inside, IMAGE_FOLDERS), _folder(inside, MASK_FOLDERS)
    lists = None if outer or not tree.file(_VOC_LISTS + "{split}.txt", split or "train") else _VOC_LISTS + "{split}.txt"
    before, after = "{split}/" * bool(outer), ""
    if images and not (outer or lists):
        if _are_splits(set(_folders(_below(inside, images))), wanted, named=bool(split)):
            after = "{split}/"
        else:
            lists = next((text for text in _OTHER_LISTS if tree.file(text, "train") and tree.file(text, "val")), None)
    if masks:
        mask_patterns = [f"{before}{masks}{after}{{name}}{{suffix}}.*"]
    elif coco := [name for name in _COCO_FILES if outer + name in files.others]:
        mask_patterns = [before + coco[0]]
    else:
        suffixes = {match[2] for path in _below(inside, images) if (match := BESIDE.fullmatch(path))}
        mask_patterns = [f"{before}{images}{after}{{name}}{suffix}.*" for suffix in sorted(suffixes)]
    return Description.parse({"images": f"{before}{images}{after}{{name}}.*", "masks": mask_patterns, "lists": lists})


def _are_splits(folders: set[str], wanted: list[str], named: bool) -> bool:
    """In images/{bus,car,train}, "train" is a vehicle."""
    splits = folders & _SPLIT_NAMES
    return any(name.lower() in folders for name in wanted) and (named or len(splits) > 1 or splits == folders)


def unexplained(tree: Tree, description: Description) -> list[str]:
    """The pictures that a proposal takes for neither images nor masks, in any split."""
    patterns = [Pattern(text) for text in (*description.images, *description.masks)]
    files = tree.files("")
    pictures = (path for path in files.pictures if path not in files.predicted)
    return [path for path in pictures if not any(pattern.matches(path) for pattern in patterns)]


def refuse_if_doubtful(tree: Tree, listing: Listing, strays: list[str]) -> None:
    """A folder of about as many pictures as there are images may hold the real masks, or more images."""
    if not listing.description.has_splits and len(lists := _below(tree.files("").others, _VOC_LISTS)) > 1:
        raise GkdError(undescribed(tree, f"has the split lists {some(lists)}, and `lists` must say which is train"))
    own_folder = listing.images[0].relative_to(tree.root).parts[0] + "/"
    place = own_folder if listing.description.images[0].startswith("{split}/") else ""
    held_out = {*SPELLINGS["val"], *SPELLINGS["test"]}
    rivals = (path for path in _below(strays, place) if "/" in path and not _BY_PRODUCTS.fullmatch(path))
    folders = Counter(os.path.dirname(path) for path in rivals if not held_out & set(re.split("[/_]", path.lower())))
    if folders.total() >= len(listing.images) / 2:
        folder = place + folders.most_common(1)[0][0]
        raise GkdError(undescribed(tree, f"holds pictures in {folder}/ that may be its masks or its images"))


def undescribed(tree: Tree, cause: str) -> str:
    """A message that shows what the folder holds, as the patterns of a description."""
    pictures = tree.files("").pictures
    splits = {word.lower() for path in pictures for word in _SPLIT_WORD.findall(os.path.dirname(path))}
    found = Counter(_pattern_of(path, len(splits) > 1) for path in pictures)
    patterns = [pattern for pattern, _ in found.most_common(8)]
    masks = [text for text in patterns if re.search("mask|label|ann|gt|seg|truth|manual|trimap", text, re.I)]
    images = [text for text in patterns if text not in masks] or patterns or ["images/{name}.jpg"]
    masks += [name for name in tree.files("").others if name.endswith(".json") and "class" not in name][:1]
    masks = [text for text in (*masks, *patterns) if text != images[0]] or ["masks/{name}.png"]
    lines = [f'images: "{images[0]}"', f'masks: "{masks[0]}"']
    lines += [f'# also here: "{text}"' for text in patterns if text not in (images[0], masks[0])]
    lines += ["# classes: {background: [0], road: [1, 2]}  # Mask values or '#RRGGBB'. Default: the class file."]
    text = "\n".join(f"    {line}" for line in lines)
    return (
        f"{tree.root} {cause}. Describe it in {tree.root / DESCRIPTION}, starting from:\n\n{text}\n\n"
        f"For a public dataset, name its kind instead, as in cityscapes:{tree.root}."
    )


def _pattern_of(path: str, has_splits: bool) -> str:
    """A path with its split and its name replaced by fields. Folders below the second are part of the name."""
    *folders, file = path.split("/")
    start = "".join(f"{folder}/" for folder in folders[:2])
    ending = re.search(r"([_-][a-z]{2}[a-z\d]*)*\.[^.]+$", file, re.I)
    return (_SPLIT_WORD.sub("{split}", start) if has_splits else start) + "{name}" + (ending[0] if ending else "")
