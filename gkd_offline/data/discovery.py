"""Finding the pictures below a folder, and accounting for every file that is not used."""

import logging
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from gkd_offline.errors import GkdError, some
from gkd_offline.files import read_json_lines

log = logging.getLogger(__name__)
T = TypeVar("T")

JOURNAL = ".predictions.jsonl"
_READ = "jpg jpeg jpe jfif png webp avif tif tiff bmp gif ppm pgm pbm pnm jp2 j2k"
EXTENSIONS = tuple(f".{ending}" for ending in _READ.split())
VIDEOS = "videos (save their frames first: ffmpeg -i VIDEO -vf fps=1 FOLDER/%06d.jpg)"
UNKNOWN_FORMATS = "pictures in a format that is not read (convert them to PNG, JPEG or TIFF)"
BEYOND_LIMIT = "images beyond --limit"
PREDICTIONS = "written by predict"
_UNREAD = {
    VIDEOS: "mp4 m4v mov avi mkv webm mpg mpeg wmv flv mts m2ts 3gp ogv h264",
    UNKNOWN_FORMATS: "heic heif jxl exr hdr psd svg tga pcx pfm dng cr2 cr3 nef arw orf raf rw2 raw "
    "dcm nii nii.gz nrrd mha mhd svs ndpi mrxs czi nd2 lif lsm fits ecw sid npy npz",
}
_ENDINGS = {reason: tuple(f".{ending}" for ending in endings.split()) for reason, endings in _UNREAD.items()}
_CLUTTER = ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


@dataclass
class Account:
    """The folders that were used, and the files that were passed over, by the reason."""

    used: Counter[str] = field(default_factory=Counter)
    passed: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

    def pass_over(self, reason: str, paths: Iterable[str | Path]) -> None:
        if texts := set(map(str, paths)):
            self.passed[reason] |= texts

    def __add__(self, other: "Account") -> "Account":
        total = Account(self.used + other.used)
        for reason, paths in (*self.passed.items(), *other.passed.items()):
            total.pass_over(reason, paths)
        return total

    def summary(self) -> dict[str, Any]:
        passed = {why: {"count": len(paths), "examples": sorted(paths)[:3]} for why, paths in self.passed.items()}
        return {"folders": dict(self.used), "passed_over": passed}

    def sentences(self) -> dict[str, str]:
        return {why: f"Passed over {len(paths)} {why}: {some(sorted(paths), 2)}." for why, paths in self.passed.items()}

    def tell(self) -> None:
        log.info("Using %s.", some([f"{count} files of {folder}" for folder, count in self.used.items()]))
        for reason, sentence in self.sentences().items():
            log.log(logging.WARNING if reason in _UNREAD else logging.INFO, "%s", sentence)


@dataclass
class Files:
    """Sorted paths, relative to the folder that was walked."""

    pictures: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    predicted: set[str] = field(default_factory=set)

    def account_for_others(self, folder: Path, account: Account) -> None:
        for name in self.others:
            reason = next((why for why, endings in _ENDINGS.items() if name.lower().endswith(endings)), None)
            account.pass_over(reason or "files that are not pictures", [folder / name])


def walk(root: Path) -> Files:
    """The files below `root`. Links are followed, hidden files are not."""
    if not root.is_dir():
        raise GkdError(f"{root} is not a folder.")
    files = Files()

    def visit(folder: Path, prefix: str, above: frozenset[str]) -> None:
        real = os.path.realpath(folder)
        if any(Path(outer).is_relative_to(real) for outer in above):  # A link back up would never end.
            return
        with os.scandir(folder) as scan:
            entries = list(scan)
        for entry in entries:
            if entry.name == JOURNAL:
                files.predicted.update(prefix + Path(name).as_posix() for name in read_journal(folder))
            elif entry.name.startswith(".") or entry.name in _CLUTTER:
                continue
            elif entry.is_dir():
                visit(folder / entry.name, f"{prefix}{entry.name}/", above | {real})
            else:
                known = entry.name.lower().endswith(EXTENSIONS)
                (files.pictures if known else files.others).append(prefix + entry.name)

    visit(root, "", frozenset())
    return Files(sorted(files.pictures), sorted(files.others), files.predicted)


def read_journal(folder: Path) -> dict[str, str]:
    """The files that `predict` wrote into a folder, each with a stamp of what it was made from."""
    lines = read_json_lines(folder / JOURNAL)
    return dict(line for line in lines if isinstance(line, list) and list(map(type, line)) == [str, str])


def normalised(text: str) -> str:
    """macOS and Linux spell accents differently."""
    return unicodedata.normalize("NFC", text)


def sample(items: Sequence[T], count: int | None) -> list[T]:
    """At most `count` items from all over the sequence, in their order. Smaller samples lie within larger ones."""
    if count is None or count >= len(items):
        return list(items)
    turns = np.arange(len(items)) * (5**0.5 - 1) / 2 % 1  # Multiples of the golden ratio spread most evenly.
    return [items[index] for index in np.sort(np.argsort(turns)[:count])]
