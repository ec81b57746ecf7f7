"""The public datasets: where their files lie, and how they are tested."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gkd_offline.data import tables
from gkd_offline.data.classes import Classes
from gkd_offline.data.discovery import walk
from gkd_offline.data.isprs import list_tiles
from gkd_offline.data.labels import LabelMap
from gkd_offline.data.listing import Keyed, Listing, MissingSplit, keyed
from gkd_offline.errors import GkdError


@dataclass(frozen=True)
class Protocol:
    """The size at which images are seen and scored. The aspect ratio is always kept."""

    short_side: int | None = None
    long_side: int | None = None
    label_scale: float = 1

    def seen_size(self, size: tuple[int, int], scale: float = 1) -> tuple[int, int]:
        factor = self.short_side / min(size) if self.short_side else 1
        factor = min(factor, self.long_side / max(size)) if self.long_side else factor
        return scaled(size, factor * scale)


def scaled(size: tuple[int, int], factor: float) -> tuple[int, int]:
    return max(1, int(size[0] * factor + 0.5)), max(1, int(size[1] * factor + 0.5))


@dataclass(frozen=True)
class Kind:
    images: str
    masks: tuple[str, ...]
    """Folders below the root, with {split} and {part}. The first that exists is used."""
    labels: LabelMap | Callable[[Path], LabelMap]
    classes: Classes = tables.STREET
    protocol: Protocol = Protocol(512)
    train_side: int | None = 512
    suffixes: tuple[str, str] = ("", "")
    prefixes: tuple[str, str] = ("", "")
    split_names: tuple[str, str] = ("train", "val")
    parts: tuple[str, ...] = ("",)
    tiles: bool = False
    flawed: bool = False
    """It is published with some masks of the wrong size."""

    @property
    def has_splits(self) -> bool:
        return "{split}" in self.images

    def listings(self, root: Path, split: str | None) -> list[Listing]:
        if split is not None and not self.has_splits:
            raise MissingSplit(f"{root} is a dataset without splits. Leave out ':{split}'.")
        if self.tiles and not (root / "img_dir").is_dir():
            return [list_tiles(root, split or "")]
        split = dict(zip(("train", "val"), self.split_names, strict=True)).get(split or "", split)
        parts = [part for part in self.parts if (root / self.images.format(split=split, part=part)).is_dir()]
        if not parts:
            missing = root / self.images.format(split=split, part=self.parts[0])
            raise MissingSplit(f"{missing} does not exist. Give the dataset's root as unpacked, and a split it has.")
        return [self._list(root, split, part) for part in parts]

    def _list(self, root: Path, split: str | None, part: str) -> Listing:
        def masks() -> Keyed:
            folders = [root / pattern.format(split=split, part=part) for pattern in self.masks]
            if (folder := next((folder for folder in folders if folder.is_dir()), None)) is None:
                raise GkdError(f"{folders[0]} does not exist. Unpack the dataset's labels there.")
            return keyed(folder, walk(folder), self.prefixes[1], self.suffixes[1])

        images = root / self.images.format(split=split, part=part)
        return Listing(
            keyed(images, walk(images), self.prefixes[0], self.suffixes[0]), masks, str(root.resolve()), part
        )


_LONG_NAMES = ("training", "validation")
_ISPRS = Kind("img_dir/{split}", ("ann_dir/{split}",), tables.AERIAL_IDS, tables.AERIAL, Protocol(), None, tiles=True)

KINDS = {
    "cityscapes": Kind(
        "leftImg8bit/{split}",
        ("gtFine/{split}",),
        tables.CITYSCAPES_IDS,
        protocol=Protocol(512, 1024),
        suffixes=("_leftImg8bit", "_gtFine_labelIds"),
    ),
    "gta5": Kind("images", ("labels",), tables.CITYSCAPES_IDS, flawed=True),
    "synthia": Kind("RGB", ("GT/LABELS",), tables.SYNTHIA_IDS),
    "urbansyn": Kind("rgb", ("ss",), tables.URBANSYN_IDS, prefixes=("rgb_", "ss_")),
    "bdd100k": Kind(
        "images/10k/{split}", ("labels/sem_seg/masks/{split}",), tables.TRAIN_IDS, protocol=Protocol(720, 1280)
    ),
    "mapillary": Kind(
        "{split}/images",
        ("{split}/v1.2/labels", "{split}/labels"),
        tables.mapillary_ids,
        protocol=Protocol(512, 1024, label_scale=0.5),
        split_names=_LONG_NAMES,
    ),
    "acdc": Kind(
        "rgb_anon/{part}/{split}",
        ("gt/{part}/{split}",),
        tables.TRAIN_IDS,
        protocol=Protocol(540, 960),
        suffixes=("_rgb_anon", "_gt_labelTrainIds"),
        parts=("night", "snow", "fog", "rain"),
    ),
    "potsdam": _ISPRS,
    "vaihingen": _ISPRS,
    "ade20k": Kind(
        "images/{split}", ("annotations/{split}",), tables.ADE20K_IDS, tables.ADE20K, split_names=_LONG_NAMES
    ),
}
